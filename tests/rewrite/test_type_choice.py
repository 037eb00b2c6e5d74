"""Mixes, fallbacks, `--tensor-type` and importance matrices."""

import re
import struct

import numpy as np
import pytest
from support.files import float_tensor

from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.gguf_write import write_gguf
from ggtool.formats.metadata import Metadata, string, u32
from ggtool.formats.tensors import F32
from ggtool.rewrite.quantize.job import Options, quantize
from ggtool.rewrite.source import Source, SourceTensor, gguf_source
from ggtool.rewrite.type_choice import TypeRule, choose_types, is_matrix
from ggtool.weights.architecture import block_index
from ggtool.weights.codecs import read_floats


def types_of(source, type_name, *rules):
    rules = [TypeRule(re.compile(pattern), name) for pattern, name in rules]
    kinds = choose_types(source, type_name, rules)
    return {t.name.removesuffix(".weight"): kind.name for t, kind in zip(source.tensors, kinds, strict=True)}


def llama_shaped(width, ffn_width, n_layers):
    shapes = {"token_embd": (8, width)}
    for layer in range(n_layers):
        roles = {"attn_q": (8, width), "attn_v": (8, width), "ffn_down": (8, ffn_width), "ffn_norm": (width,)}
        shapes |= {f"blk.{layer}.{role}": shape for role, shape in roles.items()}
    metadata = Metadata("model", {"general.architecture": string("llama"), "llama.block_count": u32(n_layers)})
    return Source(metadata, [SourceTensor(f"{n}.weight", s, F32, None, None, 0) for n, s in shapes.items()], ())


@pytest.mark.parametrize(("mix", "main", "fallback"), [("Q4_K_M", "Q4_K", "Q5_0"), ("Q5_K_M", "Q5_K", "Q5_1")])
def test_a_mix_of_smollm2s_shape_gets_the_types_of_llama_quantize(mix, main, fallback):
    favoured = {0, 1, 2, 5, 8, 11, 14, 17, 20, 23, 26, 27, 28, 29}
    expected = {"token_embd": "Q8_0"}
    for layer in range(30):
        value, down = ("Q8_0", "Q6_K") if layer in favoured else (fallback, main)
        roles = {"attn_q": fallback, "attn_v": value, "ffn_down": down, "ffn_norm": "F32"}
        expected |= {f"blk.{layer}.{role}": kind for role, kind in roles.items()}
    assert types_of(llama_shaped(576, 1536, 30), mix) == expected


def test_a_mix_of_a_hybrid_with_a_head_gets_the_types_of_llama_quantize(grafted):
    types = types_of(gguf_source(read_gguf(grafted)), "Q4_K_M")
    favoured = {"output", "blk.2.attn_qkv", "blk.2.ffn_down", "blk.4.attn_v", "blk.4.ffn_down"}
    assert {name for name, kind in types.items() if kind == "Q6_K"} == favoured
    assert (types["token_embd"], types["blk.0.ssm_alpha"], types["blk.0.ssm_conv1d"]) == ("Q4_K", "BF16", "F32")


def test_rows_that_fit_no_block_stay_in_16_bits(caplog):
    types = types_of(llama_shaped(40, 256, 1), "Q4_K")
    assert (types["blk.0.attn_q"], types["blk.0.ffn_down"]) == ("F16", "Q4_K")
    assert "3 matrices are F16, not Q4_K" in caplog.text
    with pytest.raises(GgtoolError, match="no matrix can become Q4_K"):
        types_of(llama_shaped(40, 72, 1), "Q4_K")


def test_the_first_matching_rule_wins_and_one_that_matches_nothing_is_refused():
    source = llama_shaped(576, 1536, 2)
    types = types_of(source, None, (r"blk\.1\.ffn", "Q4_0"), ("ffn|attn_v", "Q6_K"))
    roles = ("blk.1.ffn_down", "blk.0.ffn_down", "blk.0.attn_v", "blk.0.attn_q", "blk.0.ffn_norm")
    assert [types[role] for role in roles] == ["Q4_0", "Q6_K", "Q8_0", "F32", "F32"]
    with pytest.raises(GgtoolError, match="ffn_dwon matches no matrix"):
        types_of(source, "Q8_0", ("ffn_dwon", "F16"))


def write_imatrix(path, sums):
    """In either of llama-imatrix's formats, by the suffix."""
    if path.suffix == ".gguf":
        tensors = [float_tensor(f"{name}.in_sum2", values[None]) for name, values in sums.items()]
        tensors += [float_tensor(f"{name}.counts", np.full((1, 1), 512)) for name in sums]
        write_gguf(path, {"general.type": string("imatrix")}, tensors)
    else:
        entries = [
            struct.pack(f"<I{len(name)}sII", len(name), name.encode(), 4, len(values)) + values.astype("<f4").tobytes()
            for name, values in sums.items()
        ]
        path.write_bytes(struct.pack("<I", len(sums)) + b"".join(entries) + struct.pack("<II4s", 4, 4, b"text"))
    return str(path)


@pytest.fixture(scope="module")
def dense(grafted, tmp_path_factory):
    path = tmp_path_factory.mktemp("dense") / "dense.gguf"
    quantize(str(grafted), "F16", path, options=Options(unrotate=True))
    return path


def every_eighth_column(model, blocks):
    tensors = [t for t in read_gguf(model).tensors.values() if is_matrix(t) and block_index(t.name) in blocks]
    return {t.name: np.where(np.arange(t.n_columns) % 8, 1.0, 100.0) for t in tensors}


def test_an_importance_matrix_of_either_format_moves_error_off_the_important_columns(dense, tmp_path, caplog):
    name, sums = "blk.4.ffn_up.weight", every_eighth_column(dense, range(5))
    found = []
    for imatrix in (None, write_imatrix(tmp_path / "i.dat", sums), write_imatrix(tmp_path / "i.gguf", sums)):
        quantize(str(dense), "Q4_K", tmp_path / "out.gguf", options=Options(imatrix=imatrix))
        found.append(read_floats(read_gguf(tmp_path / "out.gguf").tensors[name]))
    plain, legacy, current = (np.square(x - read_floats(read_gguf(dense).tensors[name]))[:, ::8].sum() for x in found)
    assert legacy == current < 0.6 * plain
    assert read_gguf(tmp_path / "out.gguf").metadata.get("quantize.imatrix.file", str) == "i.gguf"
    assert not caplog.text


def test_a_head_that_the_importance_matrix_lacks_keeps_more_bits(dense, tmp_path, caplog):
    imatrix = write_imatrix(tmp_path / "i.gguf", every_eighth_column(dense, range(4)))
    options = Options([TypeRule(re.compile("eh_proj"), "Q5_0")], imatrix)
    groups = {group.name: group for group in quantize(str(dense), "Q4_K", tmp_path / "o.gguf", options=options).groups}
    assert (groups["head"].tensor_types, groups["ffn_up"].tensor_types) == ({"Q8_0": 7, "Q5_0": 1}, {"Q4_K": 4})
    assert "lacks 7 matrices of the MTP head" in caplog.text


@pytest.mark.parametrize(
    ("sums", "n_cut", "message"),
    [
        ({"output.weight": np.ones(128)}, 0, "128 columns for output.weight, which has 256"),
        ({"other.weight": np.ones(256)}, 0, "names no tensor of"),
        ({"output.weight": np.full(256, np.nan)}, 0, "output.weight holds NaN"),
        ({"output.weight": np.ones(256)}, 100, "cut short"),
    ],
)
@pytest.mark.parametrize("file_name", ["i.gguf", "i.dat"])
def test_a_wrong_importance_matrix_is_refused(dense, file_name, sums, n_cut, message, tmp_path):
    path = tmp_path / file_name
    write_imatrix(path, {name: np.nan_to_num(values, nan=7) for name, values in sums.items()})
    data = path.read_bytes().replace(np.float32(7).tobytes(), np.float32("nan").tobytes())
    path.write_bytes(data[: len(data) - n_cut])
    with pytest.raises(GgtoolError, match=message):
        quantize(str(dense), "Q4_K", tmp_path / "out.gguf", options=Options(imatrix=str(path)))
