import re
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
from support.backends import Model, relative_error, same_bits
from support.files import DATA, HEAD, TRUNK, float_tensor, raw_tensor, rewrite, sha256, tied_variant
from support.processes import ggtool, ggtool_json

from ggtool.backends.gpu.panels import GPU_PANELS
from ggtool.backends.panels import CPU_PANELS
from ggtool.backends.repack_cache import is_repacked
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.gguf_write import encode_header, pad
from ggtool.formats.metadata import string, u32
from ggtool.formats.tensors import LEGACY_Q2_0, PQ2_0, PTQ1_0, Q1_0, Q2_0, TensorSpec
from ggtool.rewrite.encoding import retyped
from ggtool.rewrite.graft.job import graft, strip
from ggtool.rewrite.quantize.job import Options, dry_run, quantize
from ggtool.weights.codecs import read_floats
from ggtool.weights.random_blocks import random_blocks
from ggtool.weights.weight_types import FILE_TYPES, WeightType

GOLDEN = np.load(DATA / "bonsai-tiny.npz")


def convert(source, type_name, folder, **options):
    output = folder / f"{source.stem}-{type_name}.gguf"
    quantize(str(source), type_name, output, **options)
    return output


def test_every_offered_type_can_be_written():
    assert set(get_args(WeightType)) == set(FILE_TYPES)


@pytest.mark.parametrize("type_name", ["PQ2_0", "Q2_0"])
def test_a_repack_leaves_the_dense_head_alone_and_is_undone_to_the_byte(grafted, type_name, tmp_path):
    repacked = convert(grafted, type_name, tmp_path)
    before, after = read_gguf(grafted).tensors, read_gguf(repacked).tensors
    assert {name: t.type.name for name, t in after.items()} == {
        name: type_name if t.type == PTQ1_0 else t.type.name for name, t in before.items()
    }
    assert sha256(convert(repacked, "PTQ1_0", tmp_path)) == sha256(grafted)


@pytest.mark.parametrize(
    ("type_name", "tolerance"),
    [
        ("F32", 1e-5),
        ("F16", 1e-5),
        ("BF16", 0.02),
        ("Q8_0", 0.03),
        ("Q2_0", 0.03),
        ("Q4_0", 0.4),
        ("Q4_K_M", 0.1),
        ("Q5_K", 0.1),
    ],
)
def test_each_type_keeps_the_rotation_and_the_logits(type_name, tolerance, tmp_path):
    logits = Model(convert(TRUNK, type_name, tmp_path), "cpu").logits(GOLDEN["short_tokens"])
    assert relative_error(logits, GOLDEN["short_logits"]) < tolerance


def test_floats_that_hold_ternary_values_pack_without_loss(tmp_path):
    packed = convert(convert(TRUNK, "F16", tmp_path), "PQ2_0", tmp_path)
    assert same_bits(*(Model(path, "cpu").logits(GOLDEN["short_tokens"]) for path in (packed, TRUNK)))


@pytest.mark.parametrize("type_name", ["TQ1_0", "TQ2_0"])
def test_blocks_with_different_scales_are_not_merged(type_name, tmp_path):
    with pytest.raises(GgtoolError, match=f"cannot become {type_name} without loss: it has a scale for every 128"):
        convert(TRUNK, type_name, tmp_path, lossy=True)
    assert not list(tmp_path.iterdir())


def test_dense_weights_become_ternary_only_on_request(tmp_path):
    values = np.tile(np.array([4, 3, 1, 0], np.float32), (512, 64))  # rounds to 4, 4, 0, 0
    dense = rewrite(
        convert(TRUNK, "F32", tmp_path), tmp_path / "dense.gguf", tensors={"output.weight": float_tensor("", values)}
    )
    with pytest.raises(
        GgtoolError, match=re.escape(f"relative error of {(2 / 26) ** 0.5:.3g}, with 25% of weights zeroed")
    ):
        convert(dense, "PTQ1_0", tmp_path)
    assert not (tmp_path / "dense-PTQ1_0.gguf").exists()

    assert quantize(str(dense), "TQ1_0", tmp_path / "lossy.gguf", lossy=True).ternary_error > 0.1
    repacked = convert(convert(tmp_path / "lossy.gguf", "TQ2_0", tmp_path), "PTQ1_0", tmp_path)
    assert same_bits(*(Model(path, "cpu").logits([1, 2, 3]) for path in (tmp_path / "lossy.gguf", repacked)))


def test_a_rotation_that_is_not_understood_is_not_carried_over(tmp_path):
    twisted = rewrite(TRUNK, tmp_path / "twisted.gguf", {"prism.hadamard.twist": u32(1)})
    for options in (Options(), Options(unrotate=True)):
        with pytest.raises(GgtoolError, match="twist is not understood"):
            convert(twisted, "F16", tmp_path, options=options)


UNROTATE = Options(unrotate=True)


def test_an_unrotated_file_has_no_rotation_and_the_golden_logits(tmp_path):
    plain = convert(TRUNK, "F32", tmp_path, options=UNROTATE)
    assert not [key for key in read_gguf(plain).metadata.values if key.startswith("prism.")]
    np.testing.assert_allclose(Model(plain, "cpu").logits(GOLDEN["long_tokens"]), GOLDEN["long_logits"], atol=1e-3)
    with pytest.raises(GgtoolError, match="dense weights, which PQ2_0 cannot hold"):
        convert(TRUNK, "PQ2_0", tmp_path, options=UNROTATE)


@pytest.mark.parametrize(
    "keys",
    [
        {"prism.hadamard.gdn_v_grouped": None, "prism.hadamard.block_size": u32(2)},
        {"prism.hadamard.sign_mode": string("identity"), "prism.hadamard.block_size": u32(64)},
    ],
    ids=["ungrouped", "unsigned"],
)
def test_other_rotations_fold_out_too(keys, tmp_path):
    rotated = rewrite(tied_variant(TRUNK, tmp_path / "tied.gguf"), tmp_path / "rotated.gguf", keys)
    paths = (rotated, convert(rotated, "F32", tmp_path, options=UNROTATE))
    np.testing.assert_allclose(*(Model(path, "reference").logits([5, 300, 7]) for path in paths), atol=1e-3)


def test_a_graft_that_was_unrotated_still_strips(tmp_path):
    graft(convert(TRUNK, "F16", tmp_path), HEAD, tmp_path / "grafted.gguf")
    plain = convert(tmp_path / "grafted.gguf", "F16", tmp_path, options=UNROTATE)
    assert not strip(plain, tmp_path / "trunk.gguf").verified


def test_q1_0_repacks_to_ternary_without_loss(tmp_path):
    rng, tensors = np.random.default_rng(0), read_gguf(TRUNK).tensors
    ones = {
        name: raw_tensor(name, t.shape, Q1_0, random_blocks(rng, Q1_0, *t.shape))
        for name, t in tensors.items()
        if t.type == PTQ1_0
    }
    source = rewrite(TRUNK, tmp_path / "q1_0.gguf", tensors=ones)
    repacked = convert(source, "PTQ1_0", tmp_path)
    assert {name: t.type for name, t in read_gguf(repacked).tensors.items()} == {n: t.type for n, t in tensors.items()}
    assert same_bits(*(Model(path, "cpu").logits([1, 2, 3]) for path in (source, repacked)))


def test_a_legacy_id_42_file_runs_grafts_and_converts(tmp_path):
    modern = convert(TRUNK, "PQ2_0", tmp_path)
    tensors = {name: replace(t, type=LEGACY_Q2_0) for name, t in read_gguf(modern).tensors.items() if t.type == PQ2_0}
    legacy = rewrite(modern, tmp_path / "legacy.gguf", tensors=tensors)
    changed = [pair for pair in zip(modern.read_bytes(), legacy.read_bytes(), strict=True) if pair[0] != pair[1]]
    assert changed == [(PQ2_0.ggml_id, Q2_0.ggml_id)] * 28

    assert same_bits(*(Model(path, "cpu").logits([1, 2, 3]) for path in (legacy, TRUNK)))
    assert sha256(convert(legacy, "PQ2_0", tmp_path)) == sha256(modern)
    assert sha256(convert(legacy, "PTQ1_0", tmp_path)) == sha256(TRUNK)
    graft(legacy, HEAD, tmp_path / "grafted.gguf")
    strip(tmp_path / "grafted.gguf", tmp_path / "stripped.gguf")
    assert sha256(tmp_path / "stripped.gguf") == sha256(legacy)


@pytest.mark.parametrize(
    ("gaps", "n_rows", "expected"),
    [((34, 34), 64, PQ2_0), ((36, 36), 64, Q2_0), ((64, 64), 1, Q2_0), ((34, 36), 64, None), ((36, 34), 64, None)],
    ids=["legacy", "upstream", "both fit", "mixed", "upstream and cut short"],
)
def test_the_id_42_tensors_of_a_file_must_agree(gaps, n_rows, expected, tmp_path):
    first, second = (gap * n_rows for gap in gaps)
    table = [(TensorSpec(name, (n_rows, 128), Q2_0), offset) for name, offset in (("a", 0), ("b", first))]
    (path := tmp_path / "model.gguf").write_bytes(pad(encode_header({}, table), 32) + bytes(first + second))
    if expected:
        assert [tensor.type for tensor in read_gguf(path).tensors.values()] == [expected] * 2
    else:
        with pytest.raises(GgtoolError, match=r"overlaps|cut short"):
            read_gguf(path)


def test_a_head_is_retyped_as_its_whole_model_would_be(grafted, tmp_path):
    whole = read_gguf(convert(grafted, "Q4_K_M", tmp_path)).tensors
    for name, tensor in read_gguf(HEAD).tensors.items():
        found = retyped(tensor, "Q4_K_M")
        assert (found.type, b"".join(found.chunks())) == (whole[name].type, whole[name].read_rows())


def test_the_report_gives_the_sizes_and_errors_of_the_file_and_a_dry_run_its_sizes(grafted, tmp_path):
    output = tmp_path / "out.gguf"
    result = quantize(str(grafted), "Q5_K_M", output)
    pairs = [
        [read_gguf(path).tensors[f"blk.{layer}.ffn_up.weight"] for layer in range(4)] for path in (grafted, output)
    ]
    before, after = (np.stack(list(map(read_floats, tensors))) for tensors in pairs)
    group = next(group for group in result.groups if group.name == "ffn_up")
    assert (group.source_bytes, group.bytes) == tuple(sum(t.n_bytes for t in tensors) for tensors in pairs)
    assert (group.tensor_types, group.weights) == ({"Q5_K": 4}, before.size)
    assert group.error == pytest.approx(relative_error(after, before), rel=1e-3)
    assert [group.name for group in result.groups[-2:]] == ["head", "vectors"]

    dry = dry_run(str(grafted), "Q5_K_M")
    assert dry.bytes == result.bytes == output.stat().st_size
    assert dry.groups == [replace(group, error=None) for group in result.groups]


def test_the_command_prints_its_table_and_a_dry_run_writes_nothing(tmp_path):
    arguments = ("quantize", HEAD, "--type", "q4_k_m", "--tensor-type", "attn_(k|v)=q8_0", "-o", tmp_path / "out.gguf")
    assert ggtool_json(*arguments, "--dry-run")["tensor_types"] == {"F32": 7, "Q4_K": 5, "Q6_K": 1, "Q8_0": 2}
    assert not list(tmp_path.iterdir())
    assert re.search(r"(?m)^head .* MB .* kB +\d\.\d\d +\d\.\d\d% +5 Q4_K, 1 Q6_K, 2 Q8_0$", ggtool(*arguments).stdout)
    assert "no regular expression" in ggtool(*arguments, "--tensor-type", "(=F16", expect=2).stderr


def test_repack_caches_the_output_or_else_the_source(tmp_path):
    output = tmp_path / "out.gguf"
    assert ggtool_json("quantize", TRUNK, "--type", "PQ2_0", "-o", output, "--repack", "cpu")["repacked"]["bytes"] > 0
    assert is_repacked(read_gguf(output), CPU_PANELS) and not is_repacked(read_gguf(output), GPU_PANELS)
    assert "gpu kernels" in ggtool("quantize", output, "--repack", "CUDA").stdout
    assert is_repacked(read_gguf(output), GPU_PANELS)


def test_a_dry_run_of_a_remote_file_fetches_its_header_and_matches_the_real_run(hub, tmp_path):
    hub.publish("me/tiny", TRUNK)
    dry = dry_run("hf:me/tiny", "Q8_0", UNROTATE)
    assert hub.bytes_sent < TRUNK.stat().st_size / 5
    assert quantize("hf:me/tiny", "Q8_0", tmp_path / "out.gguf", options=UNROTATE).bytes == dry.bytes
