"""A model that would give nonsense is refused, with its tensor or key named."""

import json

import numpy as np
import pytest
from support.files import TRUNK, float_tensor, raw_tensor, rewrite

from ggtool.engine.loading import load_engine
from ggtool.engine.settings import EngineSettings
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.gguf_write import place
from ggtool.formats.metadata import Metadata, Value, ValueType, boolean, f32, string, u32
from ggtool.formats.tensors import RUNNABLE_TYPES, TensorSpec, type_by_id
from ggtool.weights.architecture import head_tensors, read_architecture, trunk_tensors


def strings(*items):
    return Value.array(ValueType.STRING, items)


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({}, {"blk.2.ssm_a": None}, "tensor blk.2.ssm_a is missing"),
        ({}, {"token_embd.weight": None}, "tensor token_embd.weight is missing"),
        ({}, {"output_norm.weight": float_tensor("", np.ones(255))}, r"has shape \[255\]; the model needs \[256\]"),
        ({}, {"blk.0.extra.weight": float_tensor("", np.ones(4))}, "blk.0.extra.weight has no place"),
        ({}, {"blk.4.attn_norm.weight": float_tensor("", np.ones(256))}, "lies past the model's layers"),
        ({}, {"output.weight": raw_tensor("", (512, 256), type_by_id(10), bytes(512 * 84))}, "type Q2_K, which is not"),
        ({"general.architecture": string("mamba")}, {}, "architecture 'mamba' is not supported"),
        ({"qwen35.embedding_length": string("256")}, {}, "embedding_length should be int"),
        ({"qwen35.attention.head_count_kv": u32(3)}, {}, "does not divide 4 heads"),
        ({"qwen35.ssm.group_count": u32(0)}, {}, "ssm.group_count is 0"),
        ({"qwen35.rope.scaling.type": string("yarn")}, {}, "'yarn', which is not supported"),
        ({"prism.hadamard.version": u32(3)}, {}, "version is 3"),
        ({"prism.hadamard.version": None}, {}, "version is missing"),
        ({"prism.hadamard.twist": u32(1)}, {}, "twist is not understood"),
        ({"prism.hadamard.transform": string("dct")}, {}, "transform is 'dct'"),
        ({"prism.hadamard.block_size": u32(96)}, {}, "power of two"),
        (
            {"prism.hadamard.sign_mode": string("identity"), "prism.hadamard.block_size": u32(512)},
            {},
            "does not divide",
        ),
        ({"prism.hadamard.sign_values": Value.array(ValueType.I32, [1])}, {}, "sign_values must be"),
        ({"prism.hadamard.sign_widths": Value.array(ValueType.I32, [256, 1280])}, {}, "sign_widths lacks"),
        ({"prism.hadamard.weight_names": strings("blk.0.ssm_alpha.weight")}, {}, "cannot be rotated"),
        ({"prism.hadamard.weight_names": strings("blk.9.ffn_up.weight")}, {}, "listed in prism.hadamard.* but missing"),
        ({"prism.hadamard.tied_output": boolean(True)}, {}, "exactly when the version is 2"),
        (
            {"prism.hadamard.weight_names": strings("blk.0.ffn_up.weight")},
            {"output.weight": None},
            "tied_output must be set",
        ),
        ({"tokenizer.ggml.model": string("llama")}, {}, "tokenizer 'llama'"),
        ({"tokenizer.ggml.merges": strings("no such")}, {}, "merges do not agree"),
        ({"tokenizer.ggml.eos_token_id": u32(512)}, {}, "outside the vocabulary"),
    ],
)
def test_a_wrong_model_is_refused_at_load(keys, tensors, message, tmp_path):
    with pytest.raises(GgtoolError, match=message):
        load_engine(read_gguf(rewrite(TRUNK, tmp_path / "model.gguf", keys, tensors)), EngineSettings(backend="cpu"))


def test_the_real_27b_header_has_the_tensors_and_offsets_that_we_expect(shared):
    header = json.loads((shared / "spec/bonsai2-27b.json").read_text())
    makers = {int: u32, float: f32, str: string, list: lambda items: Value.array(ValueType.I32, items)}
    values = {k: makers[type(v)](v) for k, v in header["metadata"].items() if k.startswith(("qwen35.", "general.arch"))}
    arch = read_architecture(Metadata("27B", values), 248320)
    for expected, listed in ((trunk_tensors(arch), "tensors"), (head_tensors(arch), "mtp_tensors")):
        assert expected.problem({t["name"]: tuple(t["shape"][::-1]) for t in header[listed]}) is None

    types = {kind.name: kind for kind in RUNNABLE_TYPES}
    table, end = place(
        [TensorSpec(t["name"], tuple(t["shape"][::-1]), types[t["type"]]) for t in header["tensors"]], 32
    )
    assert [offset for _, offset in table] == [t["offset"] for t in header["tensors"]]
    assert header["file"]["data_start"] + end == header["file"]["bytes"]
