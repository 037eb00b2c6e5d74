"""Block codecs and the Hadamard transform, against real-model bytes and the gguf package."""

import hashlib

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ggtool.formats.tensors import (
    BF16,
    F16,
    PQ2_0,
    PTQ1_0,
    Q1_0,
    Q2_0,
    Q4_0,
    Q4_K,
    Q5_0,
    Q5_1,
    Q5_K,
    Q6_K,
    Q8_0,
    TERNARY_TYPES,
    TQ1_0,
    TQ2_0,
)
from ggtool.rewrite.type_choice import SEARCHED_TYPES
from ggtool.weights import codecs, ternary
from ggtool.weights.hadamard import hadamard, swap_head_axes
from ggtool.weights.random_blocks import random_blocks

seeds = st.integers(0, 2**32)
ternary_types = st.sampled_from(TERNARY_TYPES)
# The relative error of llama.cpp b9222's `ggml_quantize_chunk` on `heavy_tailed()`: plain, and weighted by importance.
LLAMA_CPP_ERRORS = {
    Q4_0: (0.10855, 0.09041), Q5_0: (0.05422, 0.04353), Q5_1: (0.04375, 0.02899),
    Q4_K: (0.08338, 0.06188), Q5_K: (0.04223, 0.03311), Q6_K: (0.02153, 0.01733),
}  # fmt: skip


def digest(values):
    return hashlib.sha256(values.astype("<f4").tobytes()).hexdigest()


def test_a_real_row_decodes_to_its_digest_and_repacks_to_its_twin(real_vectors):
    row = real_vectors["row"]
    packed = {PTQ1_0: bytes.fromhex(row["ptq1_0_hex"]), PQ2_0: bytes.fromhex(row["pq2_0_hex"])}
    for kind, data in packed.items():
        trits = ternary.unpack(data, kind)
        assert digest(codecs.decode(data, kind)) == row["decoded_sha256"]
        assert (trits.codes[0].astype(int) - 1).tolist() == row["first_block"]["trits"]
        for target, expected in packed.items():
            assert ternary.pack(trits, target) == expected
            assert codecs.encode(trits.values(), target) == expected


def test_the_transform_reproduces_the_real_digests(real_vectors):
    bits = np.unpackbits(np.frombuffer(bytes.fromhex(real_vectors["signs"]["bits_hex"]), np.uint8), bitorder="little")
    widths = real_vectors["signs"]["widths"]
    signs = dict(zip(widths, np.split(bits.astype(np.float32) * 2 - 1, np.cumsum(widths)[:-1]), strict=True))
    cases = real_vectors["transform"]["cases"]
    assert len(cases) == 5
    for case in cases:
        width = case["width"]
        x = np.random.default_rng(20260925 + width).standard_normal((2, width), dtype=np.float32)
        assert digest(x) == case["input_sha256"]
        if case["op"].startswith("permute"):
            x = x[:, swap_head_axes(3, 16, 128)]
        if case["op"].endswith("forward"):
            x = hadamard(x * signs[width], 1024)
        if case["op"] == "inverse":
            x = hadamard(x, 1024) * signs[width]
        assert digest(x) == case["output_sha256"], case["op"]


@pytest.mark.parametrize(
    ("trits", "expected"),
    [
        ([(e + e // 7) % 3 - 1 for e in range(128)], "0284f70e8eab2cfd0584e40eaaac81f781f70eaa0080ff02c8460038"),
        ([0] * 128, "80" * 24 + "7f7f0000"),
        ([1] * 128, "ff" * 24 + "fdfd0038"),
        ([-1] * 128, "00" * 26 + "0038"),
    ],
)
def test_ptq1_0_blocks_match_their_worked_examples(trits, expected):
    values = np.array(trits, np.float32) / 2
    assert codecs.encode(values, PTQ1_0).hex() == expected
    assert codecs.decode(bytes.fromhex(expected), PTQ1_0).tolist() == values.tolist()


@given(seeds, st.sampled_from([Q8_0, Q4_0, TQ1_0, TQ2_0, BF16, F16]), st.integers(-14, 12))
def test_encoders_write_the_bytes_of_the_gguf_package(seed, kind, exponent):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal((3, 256), np.float32) * np.float32(2.0**exponent)
    values[0, : rng.integers(257)] = 0
    values[1] = np.round(values[1] * 4 / 2.0**exponent)  # ties
    their_type = gguf.GGMLQuantizationType[kind.name]
    theirs = gguf.quantize(values, their_type)
    assert codecs.encode(values, kind) == theirs.tobytes()
    np.testing.assert_array_equal(codecs.decode(theirs.tobytes(), kind), gguf.dequantize(theirs, their_type).ravel())


@given(seeds, ternary_types, ternary_types)
def test_a_repack_keeps_every_value_and_is_undone(seed, source, target):
    rng = np.random.default_rng(seed)
    codes = rng.integers(0, 3, (4, 256), np.uint8)
    codes[0, : rng.choice([64, 128, 256])] = 1  # a block of zeros keeps its scale
    trits = ternary.Trits(codes, rng.standard_normal(4).astype(np.float16))
    original = ternary.pack(trits, source)
    repacked = ternary.pack(ternary.unpack(original, source), target)
    np.testing.assert_array_equal(codecs.decode(repacked, target), trits.values().ravel())
    assert ternary.pack(ternary.unpack(repacked, target), source) == original


@given(seeds, ternary_types, ternary_types)
def test_a_repack_of_any_blocks_is_exact_or_refused(seed, source, target):
    data = random_blocks(np.random.default_rng(seed), source, 2, 256)
    is_possible = target.block_weights <= source.block_weights and (
        source in (PTQ1_0, TQ1_0) or target not in (PTQ1_0, TQ1_0)
    )
    if is_possible:
        np.testing.assert_array_equal(
            codecs.decode(ternary.pack(ternary.unpack(data, source), target), target), codecs.decode(data, source)
        )
    else:
        with pytest.raises(ternary.NotRepresentableError):
            ternary.pack(ternary.unpack(data, source), target)


def test_a_block_of_zeros_merges_under_its_neighbours_scale():
    codes = np.array([[1] * 64, [2] * 64, [0] * 64, [2] * 64], np.uint8)
    trits = ternary.Trits(codes, np.array([3, 0.5, 0, 0.5], np.float16))
    merged = ternary.pack(ternary.unpack(ternary.pack(trits, Q2_0), Q2_0), TQ1_0)
    assert codecs.decode(merged, TQ1_0).tolist() == ([0] * 64 + [0.5] * 64) * 2


def test_a_q1_0_block_matches_its_worked_example():
    block = bytes.fromhex("0038" + "03" + "00" * 14 + "80")  # d = 0.5; elements 0, 1 and 127 are set
    assert codecs.decode(block, Q1_0).tolist() == [0.5] * 2 + [-0.5] * 125 + [0.5]


def test_every_half_widens_as_numpy_widens_it():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    halves = halves[~np.isnan(halves)]
    assert codecs.decode(halves.tobytes(), F16).tobytes() == halves.astype(np.float32).tobytes()


@pytest.mark.parametrize("kind", [F16, Q8_0, *SEARCHED_TYPES, PTQ1_0], ids=lambda kind: kind.name)
@pytest.mark.parametrize(
    ("value", "message"), [(1e10, "beyond the range"), (3e38, "beyond the range"), (np.inf, "NaN"), (np.nan, "NaN")]
)
def test_a_value_that_cannot_be_stored_is_refused(kind, value, message):
    values = np.ones(256, np.float32)
    values[77] = value
    with pytest.raises(OverflowError, match=message):
        codecs.encode(values, kind)


def heavy_tailed():
    rng = np.random.RandomState(0)  # the legacy generator, whose stream is frozen
    return (rng.standard_t(5, (64, 512)) * 0.05).astype(np.float32), rng.lognormal(0, 1.5, 512).astype(np.float32)


def decoded_error(values, data, kind, importance=1):
    """As the gguf package reads the blocks."""
    changes = codecs.decode(data, kind).reshape(values.shape).astype(np.float64) - values
    return np.sqrt((changes**2 * importance).sum() / (values.astype(np.float64) ** 2 * importance).sum())


@pytest.mark.parametrize("kind", SEARCHED_TYPES, ids=lambda kind: kind.name)
def test_the_search_loses_no_more_than_llama_cpp_and_says_what_it_lost(kind):
    (values, importance), (plain_limit, weighted_limit) = heavy_tailed(), LLAMA_CPP_ERRORS[kind]
    data, loss = codecs.encode_with_loss(values, kind)
    assert loss.relative_error == pytest.approx(decoded_error(values, data, kind), rel=1e-5)
    assert loss.relative_error < plain_limit + 1e-5  # Q4_0's bytes are the same
    assert (
        decoded_error(values, codecs.encode_with_loss(values, kind, importance)[0], kind, importance) < weighted_limit
    )


@given(seeds, st.sampled_from([Q8_0, *SEARCHED_TYPES]), st.integers(1, 5))
def test_the_bytes_do_not_depend_on_how_rows_are_cut(seed, kind, n_blocks):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal((3, n_blocks * kind.block_weights), np.float32)
    importance = rng.lognormal(0, 3, values.shape[1]).astype(np.float32)
    by_row = b"".join(codecs.encode_with_loss(row, kind, importance)[0] for row in values)
    assert codecs.encode_with_loss(values, kind, importance)[0] == by_row


@pytest.mark.parametrize("kind", SEARCHED_TYPES, ids=lambda kind: kind.name)
def test_awkward_blocks_stay_near_their_weights(kind):
    noise, spike = np.random.default_rng(0).standard_normal(256), np.arange(256) == 9
    importance = np.where(spike, 1e8, 1e-4).astype(np.float32)
    for row in (np.ones(256), -np.ones(256), spike, noise + 20, noise - 20, noise + 300 * spike, noise * 1e-3):
        values = row.astype(np.float32)
        assert decoded_error(values, codecs.encode(values, kind), kind) < 0.11
        assert decoded_error(values, codecs.encode_with_loss(values, kind, importance)[0], kind) < 0.2
    for row in (np.zeros(256), noise * 1e-35):
        assert not codecs.decode(codecs.encode(row.astype(np.float32), kind), kind).any()
