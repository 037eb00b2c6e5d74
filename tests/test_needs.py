"""The markers, and the summary of what was skipped."""

import os
import subprocess
import sys
from pathlib import Path

TESTS = """
import pytest

pytestmark = pytest.mark.network

@pytest.mark.parametrize("backend", ["cpu", "cuda", "opencl"])
def test_it(backend):
    raise AssertionError("it ran")
"""


def test_offline_a_test_of_the_network_skips_and_the_summary_has_one_line_for_all(tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    (tmp_path / "conftest.py").write_text(
        "import pytest\nprivate_cache = pytest.fixture(scope='session')(lambda: None)"
    )
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path), "GGTOOL_CACHE": str(tmp_path)}
    own = {"PYTHONPATH": str(Path(__file__).parent), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": ""}
    command = [sys.executable, "-m", "pytest", "-p", "support.needs", "-m", "gpu", "-o", "markers=gpu\nnetwork"]
    output = subprocess.run(
        command, cwd=tmp_path, env=os.environ | offline | own, capture_output=True, text=True
    ).stdout
    assert "    2  the demo model: go online" in output and "2 skipped, 1 deselected" in output
