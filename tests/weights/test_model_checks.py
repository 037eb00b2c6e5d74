"""A model that would give nonsense is refused, with its tensor or key named."""

import numpy as np
import pytest
from support.files import TRUNK, float_tensor, raw_tensor, rewrite

from ggtool.engine.loading import load_engine
from ggtool.engine.settings import EngineSettings
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.metadata import Value, ValueType, boolean, string, u32
from ggtool.formats.tensors import type_by_id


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
