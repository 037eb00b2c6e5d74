"""The KV cache and attention: each kernel set against the reference."""

import numpy as np
import pytest
from support.backends import count, on_every_kernel_set, open_backend, relative_error, same_bits

from ggtool.backends import ops
from ggtool.formats.tensors import F16, F32, Q4_0, Q8_0


class Layer:
    """One attention layer over seeded inputs, fed by (slot, position)."""

    def __init__(self, backend, types, n_positions, n_heads=6, n_kv_heads=2, size=64, gated=True, max_rows=300):
        rng = np.random.default_rng(0)
        self.backend = b = backend
        widths = (n_heads * size * (1 + gated), n_kv_heads * size, n_kv_heads * size)
        self.inputs = [rng.standard_normal((n_positions, width), np.float32) for width in widths]
        self.buffers = [b.buffer((max_rows, width)) for width in widths]
        self.rows = (count(b, 0), b.buffer((max_rows,), np.int32), b.buffer((max_rows,), np.int32))
        norms = [b.constant(rng.uniform(1, 2, size).astype(np.float32)) if gated else None for _ in range(2)]
        cache = b.kv_cache(ops.KvShape(*types, 2, n_positions, n_kv_heads, size))
        queries, self.out = (b.buffer((max_rows, n_heads * size)) for _ in range(2))
        frequencies = b.constant(1e4 ** -np.linspace(0, 1, size // 4))
        pairs = "halves" if gated else "adjacent"
        store = ops.StoreKv(*self.rows, *self.buffers, *norms, 1e-6, frequencies, pairs, gated, cache, queries)
        attend = ops.Attention(*self.rows, queries, self.buffers[0] if gated else None, cache, self.out)
        self.store, self.attend = b.compile([store]), b.compile([store, attend])

    def feed(self, positions, slots=0, poison=False, store_only=False):
        positions = list(positions)
        for buffer, rows in zip(
            self.rows, ([len(positions)], positions, np.broadcast_to(slots, len(positions))), strict=True
        ):
            self.backend.write(buffer, rows)
        for buffer, values in zip(self.buffers, self.inputs, strict=True):
            self.backend.write(buffer, values[positions] * (np.nan if poison else 1))
        (self.store if store_only else self.attend)()
        return self.backend.read(self.out, len(positions))


# Floats differ by rounding. With quantized keys the kernels also round queries to int8.
@pytest.mark.parametrize(
    ("types", "tolerance"),
    [((F32, F32), 2e-6), ((F16, F16), 1e-4), ((F16, Q4_0), 1e-4), ((Q8_0, Q8_0), 0.02), ((Q4_0, F16), 0.02)],
)
@pytest.mark.parametrize(
    ("n_heads", "n_kv_heads", "size", "gated"), [(6, 1, 64, True), (2, 2, 96, False), (13, 1, 32, True)]
)
def test_attention_matches_the_reference(types, tolerance, n_heads, n_kv_heads, size, gated):
    def attend(backend):
        layer = Layer(backend, types, 275, n_heads, n_kv_heads, size, gated)
        layer.feed(range(20, 250), store_only=True)
        return np.vstack([layer.feed(range(20)), layer.feed(range(250, 275))])

    assert relative_error(on_every_kernel_set(attend), attend(open_backend("reference"))) < tolerance


def test_a_head_size_that_is_no_multiple_of_a_vector():
    def attend(backend):
        return Layer(backend, (F32, F32), 40, size=20).feed(range(40))

    assert relative_error(on_every_kernel_set(attend), attend(open_backend("reference"))) < 2e-6


@pytest.mark.parametrize("kind", [F16, Q8_0, Q4_0], ids=lambda kind: kind.name)
def test_deep_rows_have_the_same_bits_split_or_whole(kind):
    """Past 4,096 the splits widen. A narrow batch shares them among threads, and a wide one does not."""
    layer, reference = (Layer(open_backend(name), (kind, kind), 4640, 2, 1, 32) for name in ("cpu", "reference"))
    for start in range(0, 4600, 230):
        layer.feed(range(start, start + 230), store_only=True)
        reference.feed(range(start, start + 230), store_only=True)
    whole = layer.feed(range(4600, 4640))
    assert relative_error(whole, reference.feed(range(4600, 4640))) < 0.02
    for width in (1, 5, 20):
        parts = [layer.feed(range(start, start + width)) for start in range(4600, 4640, width)]
        assert same_bits(np.vstack(parts), whole)


@pytest.mark.parametrize("kind", [F16, Q8_0, Q4_0], ids=lambda kind: kind.name)
def test_stale_rows_and_other_slots_never_reach_a_sum(kind):
    def attend(backend):
        clean = Layer(backend, (kind, kind), 80).feed(range(21))
        layer = Layer(backend, (kind, kind), 80)
        layer.feed([*range(80), *range(80)], [0] * 80 + [1] * 80, poison=True)
        mixed = layer.feed([*range(3), *range(21)], [0] * 3 + [1] * 21)
        assert same_bits(mixed, np.vstack([clean[:3], clean]))
        return clean

    assert np.isfinite(on_every_kernel_set(attend)).all()


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_rotation_spreads_an_outlier_in_a_q4_0_cache(backend):
    def attend(kind):
        layer = Layer(open_backend(backend), (F32, kind), 8, size=256)
        layer.inputs[2][:, ::32] += 20
        return layer.feed(range(1)).reshape(-1, 32)[:, 1:]

    # Unrotated, a step would be 2.5 and the ordinary columns would lose 70%.
    assert relative_error(attend(Q4_0), attend(F32)) < 0.5
