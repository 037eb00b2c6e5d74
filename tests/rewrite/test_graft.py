import numpy as np
import pytest
from support.files import HEAD, TRUNK, float_tensor, head_as_safetensors, rewrite, sha256, split, write_safetensors

from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.gguf_write import write_gguf
from ggtool.formats.metadata import Value, ValueType, f32, string, u32
from ggtool.measure.summary import summarize
from ggtool.rewrite.graft.head_form import HeadForm
from ggtool.rewrite.graft.job import extract, graft, strip
from ggtool.rewrite.quantize.job import quantize
from ggtool.weights.codecs import read_floats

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
    arrays, values = head_as_safetensors(enorm, shift, prefix)
    write_safetensors(path, arrays)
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
    graft(TRUNK, tmp_path / "head.safetensors", tmp_path / "out.gguf", HeadForm(option))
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
    newer = rewrite(grafted, tmp_path / "newer.gguf", {"graft.version": u32(2)})
    for attempt, message in [
        (lambda: graft(HEAD, TRUNK, out), "only a draft head"),
        (lambda: graft(TRUNK, TRUNK, out), "no MTP head"),
        (lambda: graft(grafted, HEAD, out), "already has an MTP head"),
        (lambda: strip(TRUNK, out), "no MTP head to strip"),
        (lambda: strip(HEAD, out), "only a draft head"),
        (lambda: extract(TRUNK, out), "no MTP head"),
        (lambda: extract(grafted.parent, out), "TRUNK --head THIS --extract"),
        (lambda: strip(newer, out), "has version 2"),
        (lambda: strip(grafted, grafted), "overwrite an input"),
    ]:
        with pytest.raises(GgtoolError, match=message):
            attempt()


EMBED_COPY = "blk.4.nextn.embed_tokens.weight"


def relative_error(tensor, expected):
    return np.linalg.norm(read_floats(tensor) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("type_name", "bound"), [("Q8_0", 0.02), ("Q4_K", 0.15)])
def test_a_head_is_quantized_on_the_way_in(type_name, bound, tmp_path):
    graft(TRUNK, HEAD, tmp_path / "out.gguf", HeadForm(type_name=type_name))
    tensors = read_gguf(tmp_path / "out.gguf").tensors
    for name, original in read_gguf(HEAD).tensors.items():
        assert tensors[name].type.name == (type_name if len(original.shape) == 2 else "F32")
        assert relative_error(tensors[name], read_floats(original)) < bound
    assert strip(tmp_path / "out.gguf", tmp_path / "trunk.gguf").sha256 == sha256(TRUNK)


def test_replacing_a_head_is_stripping_and_grafting(grafted, tmp_path):
    form = HeadForm(type_name="Q4_0")
    graft(grafted, HEAD, tmp_path / "swapped.gguf", form, swap=True)
    graft(TRUNK, HEAD, tmp_path / "direct.gguf", form)
    assert sha256(tmp_path / "swapped.gguf") == sha256(tmp_path / "direct.gguf") != sha256(grafted)


def test_the_embedding_copy_is_the_donors_if_that_is_plain(tmp_path):
    table = float_tensor("", np.random.default_rng(0).standard_normal((512, 256), np.float32))
    donor = rewrite(HEAD, tmp_path / "donor.gguf", tensors={"token_embd.weight": table})
    assert graft(TRUNK, donor, tmp_path / "fat.gguf", HeadForm(embed_copy=True)).head_tensors == 16
    assert read_gguf(tmp_path / "fat.gguf").tensors[EMBED_COPY].read_rows() == b"".join(table.chunks())


def test_otherwise_the_embedding_copy_is_the_trunks_unrotated(grafted, tmp_path):
    first_layer_input = np.load(TRUNK.with_suffix(".npz"))  # llama.cpp's look-ups
    tokens, expected = first_layer_input["short_tokens"], first_layer_input["short_layer_in"][0]
    for donor in (HEAD, grafted):
        graft(TRUNK, donor, tmp_path / "fat.gguf", HeadForm(embed_copy=True))
        copy = read_gguf(tmp_path / "fat.gguf").tensors[EMBED_COPY]
        assert copy.type.name == "Q8_0"
        assert np.linalg.norm(read_floats(copy)[tokens] - expected) < 0.01 * np.linalg.norm(expected)
        assert strip(tmp_path / "fat.gguf", tmp_path / "trunk.gguf").sha256 == sha256(TRUNK)


def test_an_extracted_head_grafts_like_the_original(grafted, tmp_path):
    head = tmp_path / HEAD.name
    assert extract(grafted, head).head_tensors == 15
    assert contents(head) == contents(HEAD)
    assert not any(key.startswith(("prism.", "graft.")) for key in read_gguf(head).metadata.values)
    graft(TRUNK, head, tmp_path / "again.gguf")
    assert sha256(tmp_path / "again.gguf") == sha256(grafted)


def test_a_safetensors_head_is_extracted_with_the_trunks_keys(tmp_path):
    safetensors_head(tmp_path / "head.safetensors", (0.2, 0.9), -1)
    form = HeadForm(type_name="Q8_0")
    extract(TRUNK, tmp_path / "head.gguf", tmp_path / "head.safetensors", form)
    graft(TRUNK, tmp_path / "head.gguf", tmp_path / "two steps.gguf")
    graft(TRUNK, tmp_path / "head.safetensors", tmp_path / "one step.gguf", form)
    assert contents(tmp_path / "two steps.gguf") == contents(tmp_path / "one step.gguf")


SUDOINGX_KEYS = {
    "graft.donor.name": string("Qwen"),
    "graft.head_blocks": Value.array(ValueType.U32, [4]),
    "graft.head_tensor_count": u32(15),
    "graft.tool": string("merge.py"),
}


@pytest.mark.parametrize(
    ("key_follows_count", "marks", "is_fat", "is_head_first"),
    [
        (True, SUDOINGX_KEYS, False, False),
        (True, SUDOINGX_KEYS, True, False),
        (False, SUDOINGX_KEYS | {"graft.head_blocks": u32(4)}, False, False),
        (False, {"bonsai.mtp.source": string("Qwen")}, False, False),
        (False, {"opencoti.mtp.source": string("Qwen")}, False, False),
        (False, {}, False, True),
    ],
    ids=["sudoingX lean", "sudoingX fat", "scalar blocks", "bonsai.mtp", "opencoti.mtp", "no marks, head first"],
)
def test_other_tools_grafts_strip_to_the_trunks_hash(
    key_follows_count, marks, is_fat, is_head_first, grafted, tmp_path
):
    trunk, head, values = read_gguf(TRUNK), list(read_gguf(HEAD).tensors.values()), {}
    for key, value in trunk.metadata.values.items():
        values[key] = u32(5) if key == "qwen35.block_count" else value
        if key == "qwen35.block_count" and key_follows_count:
            values["qwen35.nextn_predict_layers"] = u32(1)
    head += [float_tensor(EMBED_COPY, np.ones((512, 256)))] * is_fat
    tensors = [*head, *trunk.tensors.values()] if is_head_first else [*trunk.tensors.values(), *head]
    write_gguf(tmp_path / "theirs.gguf", values | {"qwen35.nextn_predict_layers": u32(1)} | marks, tensors)

    assert not strip(tmp_path / "theirs.gguf", tmp_path / "trunk.gguf").verified
    assert sha256(tmp_path / "trunk.gguf") == sha256(TRUNK)
    graft(tmp_path / "theirs.gguf", HEAD, tmp_path / "ours.gguf", swap=True)
    assert sha256(tmp_path / "ours.gguf") == sha256(grafted)
