"""Hugging Face folders, against what transformers computes from them."""

import json

import numpy as np
import pytest
from support.backends import Model
from support.checkpoints import CONFIGS, TOKENS, layer_shapes, random_weights, trunk_weights, write_checkpoint
from support.files import DATA

from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import read_gguf
from ggtool.text.tokenizer import Tokenizer
from ggtool.weights.codecs import read_floats
from ggtool.weights.graft import graft
from ggtool.weights.quantize import quantize


def convert(folder, config, weights):
    output = folder.with_suffix(".gguf")
    quantize(str(write_checkpoint(folder, config, weights)), "F32", output)
    return output


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_converted_model_gives_the_logits_of_transformers(name, backend, tmp_path):
    path = convert(tmp_path / name, CONFIGS[name], trunk_weights(CONFIGS[name]))
    expected = np.load(DATA / "transformers-logits.npz")[name]
    np.testing.assert_allclose(Model(path, backend).logits(TOKENS), expected, atol=5e-5)


def test_a_multimodal_checkpoint_converts_with_the_head_that_a_graft_gives(tmp_path):
    config, d = CONFIGS["qwen35"], CONFIGS["qwen35"]["hidden_size"]
    shapes = {f"mtp.layers.0.{name}": shape for name, shape in layer_shapes(config, False).items()}
    shapes |= {f"mtp.{name}.weight": (d,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    head = random_weights(shapes | {"mtp.fc.weight": (d, 2 * d)}, zero_centred=True)
    trunk = {name.replace("model.", "model.language_model."): values for name, values in trunk_weights(config).items()}
    vision = {"model.visual.blocks.0.attn.qkv.weight": np.zeros((2, 2), np.float32)}
    whole = convert(tmp_path / "whole", {"model_type": "qwen3_5", "text_config": config}, trunk | head | vision)

    bare = convert(tmp_path / "bare", config, trunk_weights(config))
    (tmp_path / "whole/model-00001-of-00002.safetensors").unlink()  # a graft needs only the head's shard
    graft(bare, tmp_path / "whole", tmp_path / "grafted.gguf", "raw")
    converted, grafted = read_gguf(whole), read_gguf(tmp_path / "grafted.gguf")
    assert {name: t.read_rows() for name, t in converted.tensors.items()} == {
        name: t.read_rows() for name, t in grafted.tensors.items()
    }
    for key in ("qwen35.block_count", "qwen35.nextn_predict_layers", "qwen35.attention.recurrent_layers"):
        assert converted.metadata.values[key] == grafted.metadata.values[key]
    hnorm = read_floats(converted.tensors["blk.3.nextn.hnorm.weight"])
    np.testing.assert_array_equal(hnorm, head["mtp.pre_fc_norm_hidden.weight"] + 1)


def test_the_tokenizer_template_and_sampling_carry_over(tmp_path):
    folder = write_checkpoint(tmp_path / "model", CONFIGS["qwen3"], trunk_weights(CONFIGS["qwen3"]))
    (folder / "chat_template.jinja").write_text("{{ messages }}é", encoding="utf-8-sig")
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.5, "top_k": 20}), encoding="utf-8-sig")
    quantize(str(folder), "F16", tmp_path / "out.gguf")
    metadata = read_gguf(tmp_path / "out.gguf").metadata
    tokenizer = Tokenizer(metadata)
    assert tokenizer.encode("! t<think><|im_end|>") == [0, 256, 257, 258]
    assert [tokenizer.piece(token, show_control=False) for token in (257, 258, 260)] == [b"<think>", b"", b""]
    assert tokenizer.eos == 258
    assert metadata.get("tokenizer.chat_template", str) == "{{ messages }}é"
    assert (metadata.get("general.sampling.temp", float), metadata.get("general.sampling.top_k", int)) == (0.5, 20)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"model_type": "gemma"}, {}, "model_type 'gemma' is not supported"),
        ({"hidden_size": "wide"}, {}, "config.json: hidden_size"),
        ({"rope_parameters": {"rope_type": "yarn"}}, {}, "rope_type"),
        ({"quantization_config": {"bits": 4}}, {}, "quantized already"),
        ({"vocab_size": 262}, {}, r"has shape \[261, 40\]; the model needs \[262, 40\]"),
        ({}, {"lm_head.weight": None}, "lm_head.weight is missing"),
        ({}, {"model.layers.1.mlp.up_proj.weight": None}, "blk.1.ffn_up.weight is missing"),
        ({}, {"model.adapter.weight": np.zeros(2, np.float32)}, "model.adapter.weight has no place"),
        ({}, {"model.norm.weight": np.zeros(40, np.int8)}, "model.norm.weight is I8"),
        ({}, {"model.norm.weight": np.full(40, np.nan, np.float32)}, "output_norm.weight holds NaN"),
    ],
)
def test_a_checkpoint_that_cannot_be_converted_says_why(config, tensors, message, tmp_path):
    weights = {
        name: values for name, values in (trunk_weights(CONFIGS["qwen3"]) | tensors).items() if values is not None
    }
    with pytest.raises(GgtoolError, match=message):
        convert(tmp_path / "model", CONFIGS["qwen3"] | config, weights)
    assert not (tmp_path / "model.gguf").exists()
