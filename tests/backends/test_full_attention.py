"""The CPU's kernel for attention that sees a whole image, against the reference."""

import numpy as np
import pytest
from support.backends import count, on_every_kernel_set, open_backend, relative_error, same_bits

from ggtool.backends import ops
from ggtool.formats.tensors import F16

N_HEADS = 2


def normal(n_positions, size):
    """Queries, keys and values."""
    return np.random.default_rng(0).standard_normal((3, n_positions, N_HEADS * size), np.float32)


def attend(b, inputs, rows=slice(None), n_live=None):
    """Store all the positions, and let those rows attend to the first `n_live`."""
    n, width = inputs.shape[1:]
    cache = b.kv_cache(ops.KvShape(F16, F16, 1, n, N_HEADS, width // N_HEADS, n, n))
    slots, positions = (b.constant(np.array(each, np.int32)) for each in ([0] * n, range(n)))
    unused, out, turns = b.buffer((n, width)), b.buffer((n, width)), b.constant(ops.as_turns(np.zeros(1)))
    queries, lasts = inputs[0, rows], b.constant(np.full(n, (n_live or n) - 1, np.int32))
    stored = map(b.constant, inputs)
    program = b.compile(
        [
            ops.StoreKv(count(b, n), positions, slots, *stored, None, None, 0, turns, "halves", False, cache, unused),
            ops.FullAttention(count(b, len(queries)), lasts, slots, b.constant(queries), None, cache, out),
        ]
    )
    b.load()
    program()
    return b.read(out, len(queries))


def error_of(inputs):
    found = on_every_kernel_set("cpu", lambda backend: attend(backend, inputs, slice(70)))
    return relative_error(found, attend(open_backend("reference"), inputs, slice(70)))


# A value is rounded to one part in 2,730 of its column's peak, which is about three times a usual value.
@pytest.mark.parametrize(("n_positions", "size"), [(1, 8), (97, 24), (203, 72), (32, 131)])
@pytest.mark.parametrize("sharpness", [0.1, 2])
def test_it_matches_the_reference(n_positions, size, sharpness):
    inputs = normal(n_positions, size)
    inputs[0] *= sharpness
    assert error_of(inputs) < 1e-3


@pytest.mark.parametrize("value", [0, 1e-7, -60000])
def test_equal_keys_and_values_fill_the_sums_and_do_not_overflow(value):
    inputs = np.full((3, 192, N_HEADS * 72), value, np.float32)
    found = on_every_kernel_set("cpu", lambda backend: attend(backend, inputs, slice(1)))
    np.testing.assert_allclose(found, float(np.float16(value)), rtol=3e-4)


def test_rows_keep_their_bits_whatever_their_neighbours_threads_and_stale_cells():
    inputs = normal(140, 24)
    whole = attend(open_backend("cpu", 1), inputs[:, :101])
    inputs[:, 101:] = np.nan
    assert same_bits(attend(open_backend("cpu", 3), inputs, n_live=101)[:101], whole)
    assert same_bits(attend(open_backend("cpu", 1), inputs, slice(37, 40), n_live=101), whole[37:40])


@pytest.mark.parametrize("part", range(3))
def test_a_nan_is_not_rounded_away(part):
    inputs = normal(100, 24)
    inputs[part, 5, 3] = np.nan
    assert np.isnan(attend(open_backend("cpu"), inputs)[5, 3])
