import gc
import json
import os
from pathlib import Path

import fake_cuda
import pytest
from hypothesis import HealthCheck, settings
from support.backends import OPEN_DEVICES
from support.files import DATA, HEAD, TRUNK
from support.mock_hub import mock_hub

from ggtool.rewrite.graft.job import graft, strip

pytest_plugins = ["support.needs"]
collect_ignore = ["soak"]  # unless it is named

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all the imported modules, which takes up to a fifth of a run


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GGTOOL_CACHE", str(tmp_path_factory.mktemp("cache")))
        for name in ("GGTOOL_URL", "GGTOOL_API_KEY"):  # or a test would use the developer's own server
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def shared_fake_kernels(tmp_path_factory, worker_id):
    own = tmp_path_factory.getbasetemp()
    fake_cuda.folder = (own if worker_id == "master" else own.parent) / "fake-cuda"


@pytest.fixture(autouse=True)
def free_device_memory():
    yield
    for device in OPEN_DEVICES:
        device.release()


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """A mock hub with no repositories, and empty caches."""
    with mock_hub(tmp_path_factory.mktemp("home"), monkeypatch) as server:
        yield server


@pytest.fixture(scope="session")
def shared():
    """The folder of other people's test data."""
    if "GGTOOL_TEST_DATA" not in os.environ:
        pytest.skip("GGTOOL_TEST_DATA is not set")
    return Path(os.environ["GGTOOL_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def real_vectors(shared):
    return json.loads((shared / "spec/bonsai2-27b-vectors.json").read_text())


@pytest.fixture(scope="session")
def grafted(tmp_path_factory):
    path = tmp_path_factory.mktemp("grafted") / "bonsai-tiny-mtp.gguf"
    graft(TRUNK, HEAD, path)
    return path


@pytest.fixture(scope="session")
def plain_trunk(tmp_path_factory):
    path = tmp_path_factory.mktemp("plain") / "qwen35-tiny.gguf"
    strip(DATA / "qwen35-tiny-mtp.gguf", path)
    return path
