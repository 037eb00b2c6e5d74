"""A published model scores a paragraph at its first start on a device. The tiny model plays one, and is noise."""

import pytest
from support.backends import device_of
from support.files import TRUNK

from ggtool.backends import select
from ggtool.backends.gpu.backend import GpuBackend
from ggtool.backends.gpu.device import FailedCheckError
from ggtool.engine import scoring
from ggtool.recipe.schema import Settings
from ggtool.resolve import loaded_model
from ggtool.resolve.resolved import resolve


@pytest.fixture(autouse=True)
def published(monkeypatch, tmp_path):
    monkeypatch.setenv("GGTOOL_CACHE", str(tmp_path))
    monkeypatch.setattr(loaded_model, "recognise", lambda *_: "bonsai-2.5")


def start(backend, **keys):
    settings = Settings(model=str(TRUNK), backend=backend, threads=1, ctx_size=64, **keys)
    return loaded_model.load_model(resolve(settings)).engine.backend.name


def test_noise_is_refused_each_time():
    for _ in range(2):
        with pytest.raises(FailedCheckError, match=r"gives noise on cpu .* under 3\.1; `ggtool doctor MODEL`"):
            start("cpu")


def test_language_is_scored_once_for_each_arithmetic(monkeypatch):
    losses = [2.0, 2.0]
    monkeypatch.setattr(scoring, "mean_loss", lambda *_: losses.pop())
    assert [start("cpu"), start("cpu"), len(losses), start("cpu", cache_type_k="q8_0"), losses] == [
        "cpu",
        "cpu",
        1,
        "cpu",
        [],
    ]


@pytest.mark.gpu
def test_auto_goes_on_from_a_gpu_that_gives_noise_and_ends_at_the_cpu(monkeypatch, caplog):
    monkeypatch.setattr(select, "_gpus", lambda: iter([("opencl", lambda: device_of("opencl"))]))
    monkeypatch.setattr(select, "_if_faster_than_cpu", lambda device: device)
    monkeypatch.setattr(GpuBackend, "check_kernels", lambda _: None)
    monkeypatch.setattr(GpuBackend, "warm_up", lambda *_: None)
    losses = [9.0, 9.0, 9.0, 2.0]
    monkeypatch.setattr(scoring, "mean_loss", lambda *_: losses.pop(0))
    with pytest.raises(FailedCheckError, match="gives noise on cpu"):
        start("auto")
    assert start("auto") == "cpu" and caplog.text.count("the next back end is tried: bonsai-tiny.gguf gives noise") == 2
