"""DFlash's walk along a block's candidates."""

import numpy as np
import pytest
from support.backends import BACKENDS, count, every_fast_backend, on_every_kernel_set, open_backend

from ggtool.backends import ops
from ggtool.formats.tensors import F16, Q4_K, StoredTensor
from ggtool.weights.random_blocks import random_blocks

N_VOCAB, N_SHORT, FIRST_CHOICE = 150, 100, 3
# Temperature, top-p, min-p and top-k, for each block.
SETTINGS = [(0, 1, 0, 0), (1, 1, 0, 0), (0.7, 0.8, 0, 5), (1.5, 1, 0.2, 0), (1, 0, 0, 0)]


def candidates(rng, n_rows, k):
    top = np.zeros((n_rows, k), ops.CANDIDATE)
    top["token"] = [rng.permutation(N_SHORT)[:k] for _ in top]
    top["logit"] = -np.sort(-rng.standard_normal(top.shape))
    return top


def walk(b, lengths, top, settings, adjustments=((0, 0, 1, 0),), selector=None, vocabulary=None, unlisted=()):
    """Return the choices and the proposals. A dead span and dead rows follow them, and must stay as they are."""
    n_rows, first_rows = sum(lengths), np.cumsum([0, *lengths])
    spans = [
        (0, row + index, 1 + n, 0, 0) for index, (row, n) in enumerate(zip(first_rows, [*lengths, 1], strict=True))
    ]
    rules = np.zeros(len(top), ops.CHOICE_SETTINGS)
    for row, (temperature, top_p, min_p, top_k) in zip(first_rows, settings, strict=False):
        rules[row] = (11 + row, temperature, top_p, min_p, top_k, 40, 0, 0, len(adjustments), 0, 0)
    choices = np.zeros(FIRST_CHOICE + len(top), ops.CHOICE)
    choices["token"][[FIRST_CHOICE + row for row in unlisted]] = -1
    op = ops.Walk(
        count(b, n_rows),
        count(b, len(lengths)),
        b.constant(np.array(spans, ops.SPAN)),
        b.constant(np.arange(7, 7 + len(top) + len(spans), dtype=np.int32)),
        b.constant(top),
        None if vocabulary is None else b.constant(vocabulary),
        selector,
        b.constant(rules),
        b.constant(np.array(list(adjustments), ops.ADJUSTMENT)),
        b.constant(choices),
        count(b, FIRST_CHOICE),
        b.buffer(top.shape, ops.PROPOSED),
    )
    program = b.compile([op])
    b.load()
    program()
    choices, proposed = b.read(op.choices, len(choices)), b.read(op.proposed, len(top))
    for untouched in (choices[:FIRST_CHOICE], choices[FIRST_CHOICE + n_rows :], proposed[n_rows:]):
        assert not any(untouched.tobytes())
    return choices[FIRST_CHOICE : FIRST_CHOICE + n_rows], proposed[:n_rows]


@every_fast_backend
@pytest.mark.parametrize(
    ("kinds", "rank", "k"), [((), 0, 32), ((F16, F16), 300, 7), ((Q4_K, F16), 256, 64)], ids=["plain", "f16", "mixed"]
)
def test_walks_of_several_blocks_match_the_reference(name, kinds, rank, k, tmp_path):
    rng, lengths = np.random.default_rng(k), [7, 6, 7, 1, 2]
    top, vocabulary = candidates(rng, sum(lengths) + 2, k), rng.permutation(N_VOCAB)[:N_SHORT].astype(np.uint32)
    hidden = rng.standard_normal((len(top), rank), np.float32) / 16
    adjustments = [(token, rng.normal(), 1.3, 0.4) for token in range(0, 600, 2)]
    tables = [StoredTensor("", (N_VOCAB, rank), kind, tmp_path / str(index), 0) for index, kind in enumerate(kinds)]
    for table in tables:
        table.path.write_bytes(random_blocks(rng, table.type, N_VOCAB, rank))

    def results(b):
        selector = ops.Selector(b.constant(hidden), *map(b.table, tables)) if tables else None
        parts = walk(b, lengths, top, SETTINGS, adjustments, selector, vocabulary if k != 7 else None)
        return np.column_stack([part[field] for part in parts for field in part.dtype.names])

    # Scores are sums of some hundred floats, and no larger than about 10.
    np.testing.assert_allclose(on_every_kernel_set(name, results), results(open_backend("reference")), atol=1e-4)


@pytest.mark.parametrize("name", BACKENDS)
def test_a_block_ends_at_a_row_with_nothing_to_draw(name):
    top = candidates(np.random.default_rng(0), 16, 4)
    top["logit"][4, 2], top["token"][8], top["token"][1] = np.nan, range(100, 104), 0
    top["token"][9], top["logit"][9] = [104, 105, 103, 106], [2, 2, 3, 1]
    bans = [(token, -np.inf, 1, 0) for token in range(100, 104)]
    choices, _ = walk(open_backend(name), [3, 3, 3, 2], top, SETTINGS[:1] * 4, bans, unlisted=[1])
    best = top["token"][:, 0]
    assert choices["token"].tolist() == [best[0], -1, -1, best[3], -1, -1, best[6], best[7], -1, 104, best[10]]


@pytest.mark.parametrize("name", BACKENDS)
def test_a_walk_draws_what_token_choice_draws_from_the_same_logits(name):
    """That is what makes a coupled draft agree with the trunk."""
    b, rng, n_rows = open_backend(name), np.random.default_rng(1), 12
    top = candidates(rng, n_rows + 1, 32)
    logits = np.full((n_rows, N_SHORT), -np.inf, np.float32)
    np.put_along_axis(logits, top["token"][:n_rows], top["logit"][:n_rows], axis=1)
    rules = np.array([(11, 0.9, 0.95, 0, 20, 40 + row, 0, 0, 0, 0, 0) for row in range(n_rows)], ops.CHOICE_SETTINGS)
    shapes = (
        ((1,), ops.ADJUSTMENT),
        ((n_rows,), ops.CHOICE),
        *(((n_rows, 1), t) for t in (ops.CANDIDATE, np.uint32, ops.PROPOSED)),
    )
    op = ops.Choose(count(b, n_rows), b.constant(logits), b.constant(rules), *(b.buffer(*each) for each in shapes))
    program = b.compile([op])
    b.load()
    program()
    expected = b.read(op.choices, n_rows)["token"]
    assert (walk(open_backend(name), [n_rows], top, [(0.9, 0.95, 0, 20)])[0]["token"] == expected).all()
    assert (expected != top["token"][:n_rows, 0]).sum() > n_rows // 2
