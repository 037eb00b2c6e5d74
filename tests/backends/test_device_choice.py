"""Which device is taken, and with how much memory, on mocks of other people's machines."""

import logging
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from support.backends import device_of
from support.files import TRUNK
from support.flagship import write_flagship_header

from ggtool import system
from ggtool.backends import check, race, select
from ggtool.backends.gpu.device import DeviceError
from ggtool.backends.gpu.lowering import fusion
from ggtool.backends.opencl import device as opencl
from ggtool.backends.select import Target, open_target
from ggtool.engine.build.assembly import assemble, lay_out
from ggtool.engine.build.plan import DoesNotFitError, plan_memory
from ggtool.engine.settings import EngineSettings
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.tensors import BF16, F32, PTQ1_0
from ggtool.recipe.files import resolve_settings

GIB = 1 << 30
INTEL, AMD = "Intel(R) OpenCL Graphics", "AMD Accelerated Parallel Processing"


def gpu(name, platform, gib, is_unified=False, **others):
    own = {"type": opencl.cl.device_type.GPU, "driver_version": "1", "extensions": "", "local_mem_size": 64 << 10}
    sizes = {"global_mem_size": gib * GIB, "max_mem_alloc_size": 4 * GIB, "host_unified_memory": is_unified}
    return SimpleNamespace(name=name, platform=SimpleNamespace(name=platform), **own | sizes | others)


@pytest.fixture
def install(monkeypatch):
    def install(*devices):
        monkeypatch.setattr(opencl.cl, "get_platforms", lambda: [Mock(get_devices=lambda: list(devices))])
        monkeypatch.setattr(opencl, "OpenClDevice", lambda device: Mock(info=opencl.describe(device)))
        monkeypatch.setattr(select, "open_cuda", Mock(side_effect=DeviceError("no card")))

    return install


def opened(**flags):
    settings = resolve_settings(None, flags)
    target = open_target(settings.backend, settings.device)
    return f"{target.device.info.name} by {target.device.info.driver.split(',')[0]}" if target.device else target.name


@pytest.mark.parametrize("other", ["OpenCLOn12", "clvk", "rusticl"])
def test_the_makers_driver_is_chosen_though_another_reports_more_memory(install, other):
    install(gpu("Arc", other, 32), gpu("Arc", INTEL, 12))
    assert (opened(), opened(device="opencl1")) == (f"Arc by {INTEL}", f"Arc by {other}")
    with pytest.raises(DeviceError, match="--device OpenCL2: the last OpenCL device is OpenCL1; `ggtool doctor`"):
        opened(device="OpenCL2")


def test_the_device_flag_takes_llama_servers_values(install, monkeypatch, caplog):
    install(gpu("Arc", INTEL, 12))
    monkeypatch.setattr(select, "open_cuda", lambda index=0: Mock(info=opencl.describe(gpu(str(index), "CUDA", 8))))
    with caplog.at_level(logging.INFO):
        names = ("CUDA1", "CUDA2,CUDA0", "none", "CPU", "Vulkan7")
        assert [opened(device=name) for name in names] == ["1 by CUDA", "2 by CUDA", "cpu", "cpu", "0 by CUDA"]
        assert opened(device="CUDA3", n_gpu_layers=0) == "cpu"
    assert [line.split(";")[0].split(",")[0] for line in caplog.messages] == [
        "--device: only CUDA2 is used",
        "--device Vulkan7: no effect here",
        "--device CUDA3: no effect here",
    ]


@pytest.mark.parametrize("device", [gpu("UHD", INTEL, 16, True), gpu("M1", "Apple", 8), gpu("Arc", "OpenCLOn12", 8)])
def test_auto_takes_a_small_gpu_only_if_it_beats_the_cpu(install, monkeypatch, device):
    install(device)
    monkeypatch.setattr(race, "speed_over_cpu", Mock(side_effect=[0.4, 1.5]))
    assert open_target("auto").reason.endswith(f"not opencl: {device.name} has 40% of the CPU's speed")
    assert [open_target(name).name for name in ("auto", "opencl")] == ["opencl", "opencl"]  # a named one is not timed


@pytest.mark.gpu
def test_a_device_is_timed_against_the_cpu_once(monkeypatch, tmp_path):
    monkeypatch.setenv("GGTOOL_CACHE", str(tmp_path))
    monkeypatch.setattr(race, "_SHAPE", (32, 1024))
    timed, turn_seconds = [], race._turn_seconds

    def time_turn(backend, tensor):
        timed.append(backend.name)
        assert turn_seconds(backend, tensor) > 0
        return {"opencl": 8.0, "cpu": 2.0}[backend.name]

    monkeypatch.setattr(race, "_turn_seconds", time_turn)
    assert [race.speed_over_cpu(device_of("opencl")) for _ in range(2)] == [0.25, 0.25] and timed == ["opencl", "cpu"]


def test_amd_is_planned_from_its_free_memory(install, monkeypatch):
    monkeypatch.setattr(system, "pages_vram", lambda: False)
    amd = {"extensions": "cl_amd_device_attribute_query", "global_free_memory_amd": [9 << 20, 4 << 20]}
    install(gpu("gfx1100", AMD, 24, **amd), gpu("Arc", INTEL, 12))
    plans = [plan_memory(read_gguf(TRUNK), EngineSettings(), open_target("opencl", f"OpenCL{i}")) for i in range(2)]
    assert [(plan.budget.device_bytes, plan.items["reserve"]) for plan in plans] == [
        (9 * GIB, GIB // 4),
        (12 * GIB, GIB),
    ]


def test_a_flag_overrides_the_hosts_free_memory(monkeypatch):
    monkeypatch.setattr(system, "available_memory_bytes", lambda: 100 << 20)
    with pytest.raises(DoesNotFitError, match="pass --ram-free SIZE"):
        plan_memory(read_gguf(TRUNK), EngineSettings(), Target("cpu"))
    assert plan_memory(read_gguf(TRUNK), resolve_settings(None, {"ram_free": GIB}).engine(), Target("cpu")).fits


@pytest.mark.parametrize("gate_type", [BF16, F32])
def test_the_start_up_check_fuses_the_files_own_gates(tmp_path, monkeypatch, gate_type):
    def fused_gates(backend):
        nodes = (node for program in backend.programs for node in fusion.fuse(program.ops))
        fused = (node for node in nodes if isinstance(node, fusion.Preparation))
        return {gate.matrix.spec.type for node in fused for gate, _ in node.gates}

    file = read_gguf(write_flagship_header(tmp_path / "27b.gguf", gate_type=gate_type), header_only=True)
    assemble(file, model := Target("cuda").backend(), lay_out(file, EngineSettings(), is_gpu=True))
    coverage = check.Coverage.of(op for program in model.programs for op in program.ops)
    monkeypatch.setattr(probe := Target("cuda").backend(), "load", lambda: None)
    check._Probe(probe, replace(coverage, weight_types=frozenset()), tmp_path)
    assert fused_gates(probe) == fused_gates(model) == {gate_type} and coverage.gates == {(PTQ1_0, gate_type)}
