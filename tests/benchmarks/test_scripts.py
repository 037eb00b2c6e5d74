"""Every benchmark loads, so that a move in the source cannot break one unseen."""

import runpy
import sys
from pathlib import Path

import pytest

SCRIPTS = [path for path in sorted(Path(__file__).parents[2].glob("benchmarks/*.py")) if "__main__" in path.read_text()]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_a_benchmark_starts_and_explains_itself(script, monkeypatch, capsys):
    monkeypatch.syspath_prepend(script.parent)
    monkeypatch.syspath_prepend(script.parent)
    monkeypatch.setattr(sys, "argv", [str(script), "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out.startswith("usage:")
