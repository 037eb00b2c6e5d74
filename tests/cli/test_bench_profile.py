"""`ggtool bench --profile` counts what a pass reads and computes."""

import pytest
from support.backends import device_of
from support.files import TRUNK
from support.processes import ggtool, ggtool_json

from ggtool import __version__, _native
from ggtool.backends import select
from ggtool.backends.gpu.backend import GpuBackend
from ggtool.engine.settings import EngineSettings
from ggtool.formats.gguf_read import read_gguf
from ggtool.measure.bench import bench
from ggtool.measure.doctor.speed import pass_bytes


def test_the_counts_are_those_of_the_file_and_the_times_add_up():
    profile = ggtool_json("bench", "-m", TRUNK, "-r", 2, "-t", 1, "--profile")["profile"]
    gates = [tensor for name, tensor in read_gguf(TRUNK).tensors.items() if name.endswith("ffn_gate.weight")]
    n_weights = 2 * sum(gate.n_rows * gate.n_columns for gate in gates)
    n_bytes = 2 * sum(gate.n_rows // 16 * _native.panel_bytes(gate.type.ggml_id, gate.n_columns) for gate in gates)
    for label, n_rows in {"prefill 64": 64, "decode": 1, "verify 4 rows": 4}.items():
        timed = profile[label]
        op = timed["ops"]["SwiGlu"]
        assert op["multiply_adds_per_second"] * op["ms"] / 1000 == pytest.approx(n_rows * n_weights)
        assert op["bytes_per_second"] * op["ms"] / 1000 == pytest.approx(n_bytes)
        assert {"Attention", "DeltaNet", "MatMul", "Prepare", "Choose"} < timed["ops"].keys()
        assert 0 < timed["outside_native_ms"] < timed["ms"]
        assert min(timed["roof_bytes_per_second"], timed["roof_multiply_adds_per_second"]) > 0


def test_the_table_names_the_roofs_and_another_back_end_is_refused():
    table = ggtool("bench", "-m", TRUNK, "-r", 1, "--profile").stdout
    assert table.count("GB/s read") == table.count("outside native code") == 3
    refusal = ggtool("bench", "-m", TRUNK, "--profile", "--backend", "reference", expect=1).stderr
    assert "--profile times the ops of the cpu, cuda and opencl back ends" in refusal


@pytest.mark.gpu
def test_a_gpu_is_profiled_by_kernel_and_the_facts_come_too(monkeypatch):
    monkeypatch.setattr(select, "open_opencl", lambda *_: device_of("opencl"))
    monkeypatch.setattr(GpuBackend, "check_kernels", lambda _: None)
    report = bench(file := read_gguf(TRUNK), EngineSettings("opencl"), 16, 1, 0, 1, with_profile=True)
    timed, n_bytes = report.profile["decode"], pass_bytes(file, "opencl")
    assert {"attention", "prepare"} < timed.ops.keys() and timed.roof_bytes_per_second > 0
    assert sum(op.bytes_per_second * op.ms / 1000 for op in timed.ops.values()) == pytest.approx(n_bytes, rel=0.1)
    assert (report.facts["ggtool"], report.facts["driver"]) == (__version__, device_of("opencl").info.driver)
