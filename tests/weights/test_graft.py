import numpy as np
import pytest
from support.files import HEAD, TRUNK, float_tensor, rewrite, sha256, split, write_safetensors

from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.metadata import Value, ValueType, f32, string, u32
from ggtool.weights.codecs import read_floats
from ggtool.weights.graft import graft, strip
from ggtool.weights.quantize import quantize
from ggtool.weights.summary import summarize

HF_NAMES = {
    "nextn.eh_proj": "fc",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
    "attn_norm": "layers.0.input_layernorm",
    "post_attention_norm": "layers.0.post_attention_layernorm",
    "attn_output": "layers.0.self_attn.o_proj",
    **{f"attn_{x}": f"layers.0.self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"layers.0.self_attn.{x}_norm" for x in "qk"},
    **{f"ffn_{x}": f"layers.0.mlp.{x}_proj" for x in ("gate", "up", "down")},
}
TOKENS = read_gguf(HEAD).metadata.get_list("tokenizer.ggml.tokens", str)


def contents(path):
    return {name: (tensor.shape, tensor.type, tensor.read_rows()) for name, tensor in read_gguf(path).tensors.items()}


def test_a_graft_is_the_untouched_trunk_then_the_head(grafted):
    trunk, model = read_gguf(TRUNK), read_gguf(grafted)
    assert grafted.read_bytes()[model.data_start :].startswith(TRUNK.read_bytes()[trunk.data_start :])
    assert contents(grafted) == contents(TRUNK) | contents(HEAD)
    changed = {key: value.decode() for key, value in model.metadata.values.items() - trunk.metadata.values.items()}
    assert {key: changed[key] for key in changed if not key.startswith("graft.")} == {
        "qwen35.block_count": 5,
        "qwen35.nextn_predict_layers": 1,
    }
    head = summarize(grafted)["draft_head"]
    assert (head["origin"], head["trunk_sha256"], head["n_tensors"]) == ("bonsai-tiny-head", sha256(TRUNK), 15)


def with_dirty_padding(path):
    model, data = read_gguf(path), bytearray(path.read_bytes())
    assert model.header_bytes < model.data_start
    data[model.header_bytes] = 7
    path.write_bytes(data + b"signature")
    return path


@pytest.mark.parametrize(
    "make_trunk",
    [
        lambda path: TRUNK,
        lambda path: rewrite(TRUNK, path, version=2),
        lambda path: with_dirty_padding(rewrite(TRUNK, path, {"general.alignment": u32(4096)})),
        lambda path: rewrite(TRUNK, path, {"qwen35.nextn_predict_layers": u32(0), "graft.tool": string("another")}),
        lambda path: rewrite(TRUNK, path, {"qwen35.nextn_predict_layers": u32(1), "qwen35.block_count": u32(5)}),
        lambda path: rewrite(
            TRUNK, path, {"qwen35.attention.recurrent_layers": Value.array(ValueType.BOOL, [True, False] * 2)}
        ),
    ],
    ids=["plain", "version 2", "padding and trailer", "keys in the way", "declares a head", "layer list"],
)
def test_stripping_restores_the_trunk_byte_for_byte(make_trunk, tmp_path):
    trunk = make_trunk(tmp_path / "trunk.gguf")
    assert graft(trunk, HEAD, tmp_path / "grafted.gguf").trunk_sha256 == sha256(trunk)
    assert summarize(tmp_path / "grafted.gguf")["n_layers"] == 4
    assert strip(tmp_path / "grafted.gguf", tmp_path / "stripped.gguf").verified
    assert sha256(tmp_path / "stripped.gguf") == sha256(trunk)


def test_a_version_1_record_stays_readable(tmp_path):
    """Spelt out, so that a change to the writer cannot change what this reads."""
    record = {
        "qwen35.block_count": u32(5),
        "qwen35.nextn_predict_layers": u32(1),
        "graft.version": u32(1),
        "graft.trunk.sha256": string("02ef47cee6a8f9283a07458714e8333679b51b44b12e6924d84ab47a0eba58f0"),
        "graft.trunk.types": string("BF16:4,F32:21,PTQ1_0:28"),
        "graft.trunk.data_bytes": Value.of(ValueType.U64, 1_011_840),
        "graft.trunk.padding": string(""),
        "graft.trunk.replaced": string((b"\x12\0\0\0\0\0\0\0qwen35.block_count\4\0\0\0\4\0\0\0").hex()),
    }
    record["graft.trunk.added"] = Value.array(ValueType.STRING, [*list(record)[1:], "graft.trunk.added"])
    result = strip(rewrite(TRUNK, tmp_path / "v1.gguf", record, read_gguf(HEAD).tensors), tmp_path / "out.gguf")
    assert result.verified and result.sha256 == sha256(TRUNK)


def test_a_split_trunk_and_a_whole_donor(grafted, tmp_path):
    (tmp_path / "donor").mkdir()
    graft(split(TRUNK, tmp_path, 2)[0], split(grafted, tmp_path / "donor", 3)[0], tmp_path / "out.gguf")
    assert contents(tmp_path / "out.gguf") == contents(grafted)
    assert strip(tmp_path / "out.gguf", tmp_path / "stripped.gguf").sha256 == sha256(TRUNK)


def test_stripping_notices_a_changed_trunk(grafted, tmp_path):
    data = bytearray(grafted.read_bytes())
    data[read_gguf(grafted).data_start + 999] ^= 1
    (tmp_path / "changed.gguf").write_bytes(data)
    with pytest.raises(GgtoolError, match="has changed since the graft"):
        strip(tmp_path / "changed.gguf", tmp_path / "out.gguf")
    assert not (tmp_path / "out.gguf").exists()


def test_stripping_a_repacked_graft_gives_the_repacked_trunk(grafted, tmp_path):
    quantize(str(grafted), "PQ2_0", tmp_path / "grafted.gguf")
    quantize(str(TRUNK), "PQ2_0", tmp_path / "trunk.gguf")
    result = strip(tmp_path / "grafted.gguf", tmp_path / "out.gguf")
    assert (result.verified, result.sha256) == (False, sha256(tmp_path / "trunk.gguf"))


def safetensors_head(path, enorm, shift, prefix="mtp."):
    """The tiny head with the embedding norm `enorm`, and `shift` added to every norm. Returns the GGUF values."""
    values = {name: read_floats(tensor) for name, tensor in read_gguf(HEAD).tensors.items()}
    values["blk.4.nextn.enorm.weight"] = np.linspace(*enorm, 256, dtype=np.float32)
    arrays = {f"{prefix}{hf}.weight": values[f"blk.4.{name}.weight"] for name, hf in HF_NAMES.items()}
    write_safetensors(path, {name: array + shift * (array.ndim == 1) for name, array in arrays.items()})
    return values


@pytest.mark.parametrize(
    ("enorm", "shift", "prefix", "option"),
    [
        ((0.2, 0.9), -1, "mtp.", "auto"),
        ((0.2, 0.9), 0, "", "auto"),
        ((0.2, 0.9), 0, "language_model.mtp.", "auto"),
        ((0.5, 1.5), -1, "mtp.", "raw"),
        ((-0.5, 1.5), 0, "mtp.", "shifted"),
    ],
)
def test_safetensors_norms_are_shifted_exactly_once(enorm, shift, prefix, option, tmp_path):
    expected = safetensors_head(tmp_path / "head.safetensors", enorm, shift, prefix)
    graft(TRUNK, tmp_path / "head.safetensors", tmp_path / "out.gguf", option)
    tensors = read_gguf(tmp_path / "out.gguf").tensors
    for name, values in expected.items():
        np.testing.assert_allclose(read_floats(tensors[name]), values, atol=1e-7, err_msg=name)


def test_doubtful_norms_are_refused_with_the_option_that_settles_them(tmp_path):
    safetensors_head(tmp_path / "head.safetensors", (0.5, 1.5), -1)
    with pytest.raises(GgtoolError, match="--head-norms raw"):
        graft(TRUNK, tmp_path / "head.safetensors", tmp_path / "out.gguf")


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({}, dict.fromkeys(read_gguf(HEAD).tensors), "declares an MTP head, but the head's tensors are missing"),
        ({}, {"blk.4.nextn.hnorm.weight": None}, "blk.4.nextn.hnorm.weight is missing"),
        (
            {},
            {"blk.4.attn_k.weight": float_tensor("", np.zeros((128, 256)))},
            r"\[128, 256\]; the model needs \[256, 256\]",
        ),
        ({"general.architecture": string("llama")}, {}, "architecture is 'llama'"),
        ({"qwen35.block_count": u32(3)}, {}, "a trunk of 2 layers"),
        ({"qwen35.rope.freq_base": f32(1e4)}, {}, "freq_base = 10000"),
        ({"tokenizer.ggml.tokens": Value.array(ValueType.STRING, TOKENS[:-1])}, {}, "it has 511 tokens"),
        ({"tokenizer.ggml.tokens": Value.array(ValueType.STRING, TOKENS[::-1])}, {}, "its token 0 is"),
        (
            {"prism.hadamard.weight_names": Value.array(ValueType.STRING, ["blk.4.attn_q.weight"])},
            {},
            "Hadamard-rotated",
        ),
    ],
)
def test_a_head_that_does_not_belong_is_refused(keys, tensors, message, tmp_path):
    with pytest.raises(GgtoolError, match=message):
        graft(TRUNK, rewrite(HEAD, tmp_path / "head.gguf", keys, tensors), tmp_path / "out.gguf")
    assert not (tmp_path / "out.gguf").exists()


def test_files_in_the_wrong_role_are_refused(grafted, tmp_path):
    out = tmp_path / "out.gguf"
    foreign = rewrite(grafted, tmp_path / "foreign.gguf", {"graft.version": None})
    newer = rewrite(grafted, tmp_path / "newer.gguf", {"graft.version": u32(2)})
    for attempt, message in [
        (lambda: graft(HEAD, TRUNK, out), "only a draft head"),
        (lambda: graft(TRUNK, TRUNK, out), "no MTP head"),
        (lambda: graft(grafted, HEAD, out), "already has an MTP head"),
        (lambda: strip(TRUNK, out), "no MTP head to strip"),
        (lambda: strip(foreign, out), "not grafted by ggtool"),
        (lambda: strip(newer, out), "has version 2"),
        (lambda: strip(grafted, grafted), "overwrite an input"),
    ]:
        with pytest.raises(GgtoolError, match=message):
            attempt()
