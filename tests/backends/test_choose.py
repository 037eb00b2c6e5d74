"""Token choice, on every back end."""

import itertools

import numpy as np
import pytest
from support.backends import BACKENDS, count, every_fast_backend, on_every_kernel_set, open_backend
from support.products import random_matrix, run

from ggtool.backends import ops
from ggtool.backends.reference.choose import cut
from ggtool.formats.tensors import F16
from ggtool.weights.codecs import read_floats

every_backend = pytest.mark.parametrize("backend", BACKENDS)


def choose(backend, logits, adjustments=(), masks=None, proposed=None, **settings):
    """Row i is position i. Returns the choices and the top candidates."""
    b = open_backend(backend) if isinstance(backend, str) else backend
    logits = np.asarray(logits, np.float32)
    n_rows = len(logits)
    records = np.zeros(n_rows, ops.CHOICE_SETTINGS)
    for name, value in ({"top_p": 1, "position": range(n_rows), "n_adjustments": len(adjustments)} | settings).items():
        records[name] = value
    op = ops.Choose(
        count(b, n_rows),
        *map(b.constant, (logits, records, np.array(list(adjustments), ops.ADJUSTMENT))),
        b.buffer((n_rows,), ops.CHOICE),
        b.buffer((n_rows, max(5, int(records["n_top"].max()))), ops.CANDIDATE),
        b.constant(np.zeros((1, 1), np.uint32) if masks is None else masks),
        b.constant(np.zeros((n_rows, 1), ops.PROPOSED) if proposed is None else proposed),
    )
    program = b.compile([op])
    b.load()
    program()
    return b.read(op.choices, n_rows), b.read(op.top, n_rows)


@pytest.mark.parametrize(("n", "n_vocab"), [(250, 1001), (24, 140_001)])  # a GPU skips most slices of the second
@every_fast_backend
def test_kernels_choose_what_the_reference_does(name, n, n_vocab):
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((n, n_vocab)) * rng.choice([0.5, 3, 40], (n, 1))
    logits[::7] = logits[::7].round()  # ties
    adjustments = [
        (token, rng.normal(), rng.uniform(1, 2), rng.normal()) for token in range(0, n_vocab, n_vocab // 111)
    ]
    settings = {
        "seed": rng.integers(0, 2**64, n, np.uint64),
        "temperature": rng.choice([0, 0.3, 1, 5], n),
        "top_k": rng.choice([0, -1, 1, 20, n_vocab], n),
        "top_p": rng.choice([0, 0.5, 0.95, 1], n),
        "min_p": rng.choice([0, 0.05, 1], n),
        "n_adjustments": rng.choice([0, len(adjustments)], n),
        "n_top": 5,
        "mask": rng.choice([0, 0, 1, 2], n),
        "n_proposed": rng.choice([0, 1, 4], n),
        "masks": rng.integers(2**32, size=(2, n_vocab // 32 + 1), dtype=np.uint32),
        "proposed": np.zeros((n, 4), ops.PROPOSED),
    }
    settings["proposed"]["token"] = rng.permuted(np.argsort(-logits)[:, :4], axis=1)
    settings["proposed"]["probability"] = rng.dirichlet(np.ones(4), n) * rng.choice([0.01, 0.9], (n, 1))
    found = on_every_kernel_set(name, lambda backend: choose(backend, logits, adjustments, **settings)[0])
    expected, expected_top = choose("reference", logits, adjustments, **settings)
    np.testing.assert_array_equal(found[["token", "logit"]], expected[["token", "logit"]])
    np.testing.assert_allclose(found["log_sum_exp"], expected["log_sum_exp"], rtol=3e-7 * np.sqrt(n_vocab / 1001))
    np.testing.assert_array_equal(choose(name, logits, adjustments, **settings)[1], expected_top)


@every_fast_backend
def test_wide_cuts_fall_at_the_token_where_the_reference_puts_them(name):
    """A proposal with almost no chance is kept exactly if the cuts keep it. Rows propose the tokens beside each cut."""
    rng, n_vocab = np.random.default_rng(0), 20_001
    falling = -1.1 * np.log(np.arange(1, n_vocab + 1))
    shapes = [rng.permutation(falling), falling, rng.standard_normal(n_vocab).round(), np.zeros(n_vocab)]
    cuts = [(0, 0.7, 0), (0, 0.95, 0), (0, 0.95, 1e-3), (0, 1, 1e-4), (300, 1, 0), (9000, 0.9, 0)]
    rows = []
    for logits, settings in itertools.product(np.float32(shapes), cuts):
        order, n_kept = np.argsort(-logits, kind="stable"), len(cut(logits, *settings)[0])
        rows += [
            (logits, *settings, token, rank < n_kept) for rank, token in enumerate(order) if -2 < rank - n_kept < 1
        ]
    logits, top_k, top_p, min_p, tokens, is_kept = map(np.array, zip(*rows, strict=True))
    proposed = np.array([[(token, 1e-20)] for token in tokens], ops.PROPOSED)
    settings = {"temperature": 1, "top_k": top_k, "top_p": top_p, "min_p": min_p, "n_proposed": 1}
    choices, top = choose(
        name, logits, proposed=proposed, n_top=[1024 * (i % 4 == 0) for i in range(len(rows))], **settings
    )
    np.testing.assert_array_equal(choices["token"] == tokens, is_kept)
    np.testing.assert_array_equal(top["token"][::4], np.argsort(-logits[::4], kind="stable")[:, :1024])


@every_backend
@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [0.01, 0.16, 0.04, 0.09]),
        ({"top_k": 2}, [0, 0.4, 0, 0.3]),
        ({"top_p": 0.75}, [0, 0.4, 0.2, 0.3]),
        ({"top_k": 3, "top_p": 0.75}, [0, 0.4, 0, 0.3]),
        ({"min_p": 0.4, "temperature": 2}, np.sqrt([0, 0.4, 0.2, 0.3])),
    ],
)
def test_draws_follow_the_distribution(backend, settings, weights):
    n = 4000 if backend in ("reference", "cpu") else 250
    choices, _ = choose(backend, np.log([[0.1, 0.4, 0.2, 0.3]] * n), **{"temperature": 1, "seed": 5} | settings)
    counts, expected = np.bincount(choices["token"], minlength=4), n * np.array(weights) / sum(weights)
    assert (counts[expected == 0] == 0).all()
    chi_square = ((counts - expected)[expected > 0] ** 2 / expected[expected > 0]).sum()
    assert chi_square < 16.3  # 3 degrees of freedom, p = 0.001


@every_backend
def test_a_mask_bans_tokens_before_the_cuts(backend):
    logits, masks = [np.arange(40)] * 3, np.array([[0b1010, 0], [0, 0b100], [0, 0]], np.uint32)
    choices, _ = choose(backend, logits, masks=masks, mask=[1, 2, 3], temperature=1, top_k=1)
    assert choices["token"].tolist() == [3, 34, -1]


@every_backend
def test_a_proposal_is_kept_as_often_as_can_be_and_leaves_the_distribution_alone(backend):
    n = 4000 if backend in ("reference", "cpu") else 250
    p, q = np.array([0, 4, 2, 3]) / 9, np.array([0.3, 0.1, 0.5, 0.1])  # top-k cuts the first token
    drafted = np.random.default_rng(0).choice(4, n, p=q)
    proposed = np.array([[((d + i) % 4, q[(d + i) % 4]) for i in range(4)] for d in drafted], ops.PROPOSED)
    logits = np.log([[0.1, 0.4, 0.2, 0.3]] * n)
    tokens = choose(backend, logits, proposed=proposed, n_proposed=4, temperature=1, top_k=3)[0]["token"]
    counts = np.bincount(tokens, minlength=4)
    assert counts[0] == 0 and ((counts - n * p)[1:] ** 2 / (n * p[1:])).sum() < 13.8  # 2 degrees of freedom
    assert (tokens == drafted).mean() == pytest.approx(np.minimum(p, q).sum(), abs=1.7 / np.sqrt(n))


@every_backend
def test_adjustments_steer_the_choice_but_not_the_reported_logits(backend):
    logits = [[4, 3, -1, 0]]
    assert choose(backend, logits, [(0, 0, 2, 0)])[0]["token"] == 1
    assert choose(backend, logits, [(0, 0, 1, 0.5)])[0]["token"] == 0
    choices, top = choose(backend, logits, [(2, 9, 1, 0)], n_top=2)
    assert choices[["token", "logit"]].tolist() == [(2, -1)]
    assert top[0, :2].tolist() == [(0, 4), (1, 3)]


@every_backend
def test_a_row_with_nothing_finite_to_choose_gives_no_token(backend):
    choices, _ = choose(backend, [[0, np.nan, 1], [np.inf, 0, 1], [0, 2, 1]], temperature=1, top_k=1, n_top=2)
    assert choices["token"].tolist() == [-1, -1, 1]
    assert choose(backend, [[0, 1]], [(0, -np.inf, 1, 0), (1, -np.inf, 1, 0)])[0]["token"] == -1


@every_backend
def test_a_choice_feeds_a_look_up_without_the_host(backend, tmp_path):
    b, table = open_backend(backend), random_matrix(tmp_path, F16, 3, 32)
    logits, settings = (
        b.constant(np.array([[0, 1, 2], [0, np.nan, 0]], np.float32)),
        b.buffer((2,), ops.CHOICE_SETTINGS),
    )
    adjustments, top, proposed = (b.buffer((2, 1), dtype) for dtype in (ops.ADJUSTMENT, ops.CANDIDATE, ops.PROPOSED))
    choices, out, masks = b.buffer((5,), ops.CHOICE), b.buffer((3, 32)), b.buffer((1, 1), np.uint32)
    program = [
        ops.Choose(count(b, 2), logits, settings, adjustments, choices, top, masks, proposed, first_choice=count(b, 3)),
        ops.Embed(count(b, 3), b.constant(np.array([~3, 1, ~4], np.int32)), b.matrix(table), None, out, choices),
    ]
    np.testing.assert_array_equal(run(b, program, out), read_floats(table)[[2, 1, 0]])
    assert b.read(choices, 5)["token"].tolist() == [0, 0, 0, 2, -1]
