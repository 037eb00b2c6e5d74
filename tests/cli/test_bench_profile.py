"""`ggtool bench --profile` counts what a pass reads and computes."""

import pytest
from support.files import TRUNK
from support.processes import ggtool, ggtool_json

from ggtool import _native
from ggtool.formats.gguf_read import read_gguf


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
    assert "--profile times the ops of the cpu back end" in refusal
