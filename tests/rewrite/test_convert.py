"""Hugging Face folders, against what transformers computes from them."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.backends import Model
from support.checkpoints import CONFIGS, TOKENS, layer_shapes, random_weights, trunk_weights, write_checkpoint
from support.files import DATA, TRUNK, write_safetensors

from ggtool.engine.build.draft_files import check_draft_file
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import read_gguf
from ggtool.measure.summary import summarize
from ggtool.rewrite.graft.head_form import HeadForm
from ggtool.rewrite.graft.job import graft
from ggtool.rewrite.quantize.job import Options, quantize
from ggtool.text.tokenizer import Tokenizer
from ggtool.weights.architecture import check_model
from ggtool.weights.codecs import read_floats


def convert(folder, config, weights):
    output = folder.with_suffix(".gguf")
    quantize(str(write_checkpoint(folder, config, weights)), "F32", output)
    return output


def head_weights(embedding_norm=None):
    """Raw. Unless it is given, the embedding norm has both signs."""
    d = CONFIGS["qwen35"]["hidden_size"]
    shapes = {f"mtp.layers.0.{name}": shape for name, shape in layer_shapes(CONFIGS["qwen35"], False).items()}
    shapes |= {f"mtp.{name}.weight": (d,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    weights = random_weights(shapes | {"mtp.fc.weight": (d, 2 * d)}, zero_centred=True)
    if embedding_norm:
        weights["mtp.pre_fc_norm_embedding.weight"][:] = embedding_norm
    return weights


def shifted(head):
    return {name: values + (values.ndim == 1) for name, values in head.items()}


def contents(path):
    return {name: (tensor.shape, tensor.read_rows()) for name, tensor in read_gguf(path).tensors.items()}


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_converted_model_gives_the_logits_of_transformers(name, backend, tmp_path):
    path = convert(tmp_path / name, CONFIGS[name], trunk_weights(CONFIGS[name]))
    expected = np.load(DATA / "transformers-logits.npz")[name]
    np.testing.assert_allclose(Model(path, backend).logits(TOKENS), expected, atol=5e-5)


def test_a_multimodal_checkpoint_converts_with_the_head_that_a_graft_gives(tmp_path, caplog):
    caplog.set_level("INFO", "ggtool")
    config, head = CONFIGS["qwen35"], head_weights()
    trunk = {name.replace("model.", "model.language_model."): values for name, values in trunk_weights(config).items()}
    vision = {"model.visual.blocks.0.attn.qkv.weight": np.zeros((2, 2), np.float32)}
    whole = convert(tmp_path / "whole", {"model_type": "qwen3_5", "text_config": config}, trunk | head | vision)
    assert "vision tower is left out" in caplog.text

    bare = convert(tmp_path / "bare", config, trunk_weights(config))
    (tmp_path / "whole/model-00001-of-00002.safetensors").unlink()  # a graft needs only the head's shard
    graft(bare, tmp_path / "whole", tmp_path / "grafted.gguf", HeadForm("raw"))
    converted, grafted = read_gguf(whole), read_gguf(tmp_path / "grafted.gguf")
    assert contents(whole) == contents(grafted.path)
    for key in ("qwen35.block_count", "qwen35.nextn_predict_layers", "qwen35.attention.recurrent_layers"):
        assert converted.metadata.values[key] == grafted.metadata.values[key]
    hnorm = read_floats(converted.tensors["blk.3.nextn.hnorm.weight"])
    np.testing.assert_array_equal(hnorm, head["mtp.pre_fc_norm_hidden.weight"] + 1)


def test_a_head_is_shifted_once_however_it_comes(tmp_path):
    config, raw = CONFIGS["qwen35"], head_weights(embedding_norm=-0.25)
    bare = convert(tmp_path / "bare", config, trunk_weights(config))
    whole = convert(tmp_path / "whole", config, trunk_weights(config) | raw)
    assert read_floats(read_gguf(whole).tensors["blk.3.nextn.enorm.weight"]).tolist() == [0.75] * 40
    assert contents(convert(tmp_path / "merged", config, trunk_weights(config) | shifted(raw))) == contents(whole)

    mlx = {name.removeprefix("mtp."): values for name, values in shifted(raw).items()}
    for source, trunk in (
        (write_checkpoint(tmp_path / "head", config, raw), None),
        (write_safetensors(tmp_path / "raw.safetensors", raw), str(bare)),
        (write_safetensors(tmp_path / "mlx.safetensors", mlx), str(tmp_path / "bare")),
        (tmp_path / "whole", str(whole)),
    ):
        quantize(str(source), "F32", tmp_path / "head.gguf", options=Options(trunk=trunk))
        graft(bare, tmp_path / "head.gguf", tmp_path / "grafted.gguf")
        assert contents(tmp_path / "grafted.gguf") == contents(whole), source


def test_a_head_alone_needs_its_sizes_and_telltale_norms(tmp_path):
    trunk = str(convert(tmp_path / "bare", CONFIGS["qwen35"], trunk_weights(CONFIGS["qwen35"])))
    head, output = str(write_safetensors(tmp_path / "head.safetensors", head_weights())), tmp_path / "head.gguf"
    for options, message in (
        (Options(), "name its model with --trunk"),
        (Options(trunk=str(TRUNK)), "does not fit this trunk"),
        (Options(trunk=trunk), "pass --head-norms raw"),
    ):
        with pytest.raises(GgtoolError, match=message):
            quantize(head, "F16", output, options=options)
    for norms, expected in (("raw", shifted(head_weights())), ("shifted", head_weights())):
        quantize(head, "F16", output, options=Options(trunk=trunk, head_norms=norms))
        found = read_floats(read_gguf(output).tensors["blk.3.nextn.hnorm.weight"])
        np.testing.assert_array_equal(found, expected["mtp.pre_fc_norm_hidden.weight"])


DRAFTER = DATA / "bonsai-tiny-dflash2.gguf"
DRAFTER_CONFIG = {
    "architectures": ["DFlash2DraftModel"], "model_type": "qwen3", "vocab_size": 512, "hidden_size": 256,
    "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
    "head_dim": 128, "max_position_embeddings": 4096, "rope_theta": 1e6, "block_size": 8,
    "use_sliding_window": True, "sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"],
    "dflash_config": {
        "mask_token_id": 509, "target_layer_ids": [0, 1, 2],
        "conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 128, "selector_top_k": 8,
    },
}  # fmt: skip
# The same drafter as the speculators library describes one: no key of the other form is left at the top.
SPECULATORS_CONFIG = dict.fromkeys(DRAFTER_CONFIG) | {
    "architectures": ["DFlashDraftModel"], "aux_hidden_state_layer_ids": [1, 2, 3], "block_size": 8,
    "sliding_window_non_causal": True,
    **{key: value for key, value in DRAFTER_CONFIG["dflash_config"].items() if key != "target_layer_ids"},
    "transformer_layer_config": {
        key: value for key, value in DRAFTER_CONFIG.items()
        if key not in ("architectures", "block_size", "dflash_config", "use_sliding_window")
    },
}  # fmt: skip
SHORT_HEAD = {"lm_head.weight": np.eye(4, 256, dtype=np.float32), "t2d": np.zeros(512, bool)}
DRAFTER_NAMES = {
    r"blk": "layers", r"enc\.output_norm": "hidden_norm", r"output_norm": "norm",
    r"attn_norm": "input_layernorm", r"ffn_norm": "post_attention_layernorm",
    r"attn_conv": "attention_conv", r"ffn_conv": "mlp_conv", r"_base": ".base_kernel", r"_proj": ".kernel_projection",
    r"attn_(.)_norm": r"self_attn.\1_norm", r"attn_(.)(utput)?\.": r"self_attn.\1_proj.", r"ffn_(\w+)": r"mlp.\1_proj",
    r"selector_hidden": "candidate_selector.hidden_projection",
    r"selector_(\w+cessor)\.weight": r"candidate_selector.\1_codebook",
}  # fmt: skip


def write_drafter(folder, config=None, tensors=None):
    """The golden drafter, as its checkpoint would be."""
    weights = {}
    for name, tensor in read_gguf(DRAFTER).tensors.items():
        for pattern, replacement in DRAFTER_NAMES.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = read_floats(tensor)
    folder.mkdir()
    config = {key: value for key, value in (DRAFTER_CONFIG | (config or {})).items() if value is not None}
    (folder / "config.json").write_text(json.dumps(config))
    weights = {name: values for name, values in (weights | (tensors or {})).items() if values is not None}
    return str(write_safetensors(folder / "model.safetensors", weights).parent)


def test_a_drafters_checkpoint_converts_to_the_golden_file(tmp_path):
    quantize(write_drafter(tmp_path / DRAFTER.stem), "F16", tmp_path / "out.gguf", options=Options(trunk=str(TRUNK)))
    assert contents(tmp_path / "out.gguf") == contents(DRAFTER)
    ours, golden = (read_gguf(path).metadata.values for path in (tmp_path / "out.gguf", DRAFTER))
    assert ours.pop("dflash.rope.dimension_count").decode() == 128  # the default
    assert ours == golden


@pytest.mark.parametrize(
    ("config", "dtype"), [({}, np.int32), (SPECULATORS_CONFIG, np.int64)], ids=["own", "speculators"]
)
def test_a_short_vocabularys_offsets_become_ids_and_outlast_quantizing(config, dtype, tmp_path):
    tensors = SHORT_HEAD | {"d2t": np.array([7, 0, 98, 508], dtype)}
    source = write_drafter(tmp_path / "drafter", config | {"draft_vocab_size": 4}, tensors)
    assert summarize(Path(source))["types"][f"I{8 * np.dtype(dtype).itemsize}"]["n_params"] == 4
    quantize(source, "F16", tmp_path / "f16.gguf")
    quantize(str(tmp_path / "f16.gguf"), "Q4_K_M", tmp_path / "small.gguf")
    trunk, small = read_gguf(TRUNK), read_gguf(tmp_path / "small.gguf")
    assert np.frombuffer(small.tensors["d2t"].read_rows(), np.int64).tolist() == [7, 1, 100, 511]
    assert (read_floats(small.tensors["output.weight"]).argmax(axis=1) == range(4)).all()
    ours, golden = (check_draft_file(file, trunk, check_model(trunk)).dflash for file in (small, read_gguf(DRAFTER)))
    assert ours == replace(golden, n_draft_vocab=4) and summarize(small.path)["n_draft_vocab"] == 4


def test_a_drafter_without_a_tokenizer_quantizes_and_fits_its_trunk(tmp_path):
    quantize(write_drafter(tmp_path / "drafter"), "F16", tmp_path / "f16.gguf")
    types = quantize(str(tmp_path / "f16.gguf"), "Q4_K_M", tmp_path / "small.gguf").tensor_types
    assert types == {"Q4_K": 18, "Q6_K": 2, "Q5_0": 2, "F32": 14}
    trunk = read_gguf(TRUNK)
    small, golden = (
        check_draft_file(read_gguf(path), trunk, check_model(trunk)) for path in (tmp_path / "small.gguf", DRAFTER)
    )
    assert small.dflash == golden.dflash


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"dflash_config": {"mask_token_id": 509}}, {}, "target_layer_ids: Field required"),
        ({"final_logit_softcapping": 30}, {}, "final_logit_softcapping"),
        ({"vocab_size": 600}, {}, r"the drafter was made for \[600, 256\]"),
        ({}, {"fc.weight": None}, "fc.weight is missing"),
        ({}, SHORT_HEAD | {"d2t": np.zeros(4, np.float32)}, "d2t is F32, and must be I64 or I32"),
        ({}, SHORT_HEAD | {"d2t": np.zeros(4, bool)}, "d2t is BOOL; I64 and I32 are read"),
        ({}, SHORT_HEAD | {"d2t": np.array([0, 0, 0, 509])}, "row 3 the token 512, outside the vocabulary of 512"),
        ({}, SHORT_HEAD | {"d2t": np.array([3, 0, 0, 0])}, "rows 0 and 3 the same token, 3"),
        ({}, SHORT_HEAD | {"d2t": np.array([3, 0, 0])}, r"d2t has shape \[3\], and output.weight has 4 rows"),
        ({"draft_vocab_size": 4}, {}, "draft_vocab_size is 4, but it drafts 512 tokens"),
        (SPECULATORS_CONFIG | {"sample_from_anchor": True}, {}, "sample_from_anchor"),
        (SPECULATORS_CONFIG | {"sliding_window_non_causal": False}, {}, "only some layers are causal"),
    ],
)
def test_a_drafter_that_cannot_be_converted_says_why(config, tensors, message, tmp_path):
    source = write_drafter(tmp_path / "drafter", config, tensors)
    with pytest.raises(GgtoolError, match=message):
        quantize(source, "F16", tmp_path / "out.gguf", options=Options(trunk=str(TRUNK)))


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
