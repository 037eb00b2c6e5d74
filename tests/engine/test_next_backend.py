"""`--backend auto` passes over a GPU that fails its start-up check. This machine's OpenCL device plays two GPUs."""

import pytest
from support.backends import device_of
from support.engines import SHORT, generate
from support.files import TRUNK

from ggtool.backends import check, race, select
from ggtool.backends.gpu.backend import GpuBackend
from ggtool.backends.gpu.device import DeviceError, FailedCheckError
from ggtool.backends.opencl import device as opencl
from ggtool.engine.loading import load_engine
from ggtool.engine.settings import EngineSettings
from ggtool.formats.gguf_read import read_gguf
from ggtool.measure.doctor.devices import Finding, automatic_choice
from ggtool.recipe.schema import Settings
from ggtool.resolve.loaded_model import load_model
from ggtool.resolve.resolved import resolve

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def two_gpus(monkeypatch):
    def no_cuda(index=0):
        raise DeviceError("no card")

    device_of("opencl")
    devices = opencl.list_devices()[:1] * 2
    monkeypatch.setattr(select, "open_cuda", no_cuda)
    monkeypatch.setattr(opencl, "list_devices", lambda: devices)
    monkeypatch.setattr(opencl, "is_gpu", lambda _: True)
    monkeypatch.setattr(race, "speed_over_cpu", lambda _: 2.0)


def load(backend):
    return load_engine(read_gguf(TRUNK), EngineSettings(backend, n_threads=1, n_ctx=64, spec_type="none"))


def test_a_driver_that_cannot_compile_the_kernels_leaves_the_cpu(monkeypatch, caplog):
    monkeypatch.setattr(opencl, "source_text", lambda _: "#error too old")
    engine = load("auto")
    assert engine.backend.name == "cpu" and len(generate(engine, SHORT[:5], max_tokens=3)[0]) == 3
    assert caplog.text.count("opencl failed its start-up check, so the next back end is tried: OpenCL could not") == 2
    with pytest.raises(DeviceError, match="OpenCL could not compile"):
        load("opencl")


@pytest.mark.parametrize(("errors", "name"), [([1.0, 0.01], "opencl"), ([1.0, 1.0], "cpu")])
def test_a_gpu_that_computes_wrongly_is_passed_over(monkeypatch, errors, name):
    left = iter(errors)
    monkeypatch.setattr(GpuBackend, "build_every_kernel", lambda _: None)
    monkeypatch.setattr(check, "kernel_errors", lambda *_: {"product": next(left)})
    assert load("auto").backend.name == name and not list(left)


def test_a_gpu_that_fails_once_it_is_loaded_is_passed_over_too(monkeypatch):
    def disagree(backend, passes):
        raise FailedCheckError("two variants of a kernel disagree")

    monkeypatch.setattr(GpuBackend, "check_kernels", lambda _: None)
    monkeypatch.setattr(GpuBackend, "warm_up", disagree)
    assert load("auto").backend.name == "cpu"


def test_a_resolved_model_is_planned_again_for_the_next_back_end(monkeypatch):
    monkeypatch.setattr(GpuBackend, "build_every_kernel", lambda _: None)
    monkeypatch.setattr(check, "kernel_errors", lambda *_: {"product": 1.0})
    resolved = resolve(Settings(model=str(TRUNK), threads=1, ctx_size=64))
    assert (resolved.plan.backend, load_model(resolved).engine.plan.backend) == ("opencl", "cpu")


def test_a_gpu_that_auto_came_to_is_reopened_by_auto():
    assert [select.open_target(name).name_to_reopen for name in ("auto", "opencl")] == ["auto", "opencl"]


def test_the_doctor_says_what_auto_would_come_to():
    info = device_of("opencl").info
    failed = Finding("opencl", "failed", f"{info.name}, 2.00 GiB, {info.driver}", "it is wrong")
    assert automatic_choice([]).startswith("opencl") and automatic_choice([failed]).startswith("cpu")
