"""One attention layer on any back end."""

import numpy as np

from ggtool.backends import ops
from ggtool.backends.recent_ring import recent_shape
from support.backends import count


class Layer:
    """One attention layer over seeded inputs, fed by (slot, position)."""

    def __init__(
        self, backend, types, n_positions, n_heads=6, n_kv_heads=2, size=64, gated=True, block=0, ahead=0, **cache
    ):
        """With `ahead` it has a recent ring, for batches of up to that many rows."""
        rng, max_rows = np.random.default_rng(0), 256
        self.backend = b = backend
        widths = (n_heads * size * (1 + gated), n_kv_heads * size, n_kv_heads * size)
        self.inputs = [rng.standard_normal((min(n_positions, 5003), width), np.float32) for width in widths]
        self.buffers = [b.buffer((max_rows, width)) for width in widths]
        self.rows = (count(b, 0), b.buffer((max_rows,), np.int32), b.buffer((max_rows,), np.int32))
        norms = [b.constant(rng.uniform(1, 2, size).astype(np.float32)) if gated else None for _ in range(2)]
        cells = {"n_cells": n_positions, "vram_cells": cache.get("n_cells", n_positions)}
        cache = b.kv_cache(ops.KvShape(*types, 2, n_positions, n_kv_heads, size, **cells | cache))
        recent = b.kv_cache(recent_shape(cache.shape, ahead)) if ahead else None
        queries, self.out = (b.buffer((max_rows, n_heads * size)) for _ in range(2))
        turns = b.constant(ops.as_turns(1e4 ** -np.linspace(0, 1, size // 4)))
        pairs = "halves" if gated else "adjacent"
        store = ops.StoreKv(*self.rows, *self.buffers, *norms, 1e-6, turns, pairs, gated, cache, queries, recent=recent)
        lasts = b.constant(np.full(max_rows, block, np.int32)) if block else None
        attend = ops.Attention(*self.rows, queries, self.buffers[0] if gated else None, cache, self.out, lasts, recent)
        self.store, self.attend = b.compile([store]), b.compile([store, attend])
        b.load()

    def feed(self, positions, slots=0, poison=False, store_only=False):
        positions = list(positions)
        for buffer, rows in zip(
            self.rows, ([len(positions)], positions, np.broadcast_to(slots, len(positions))), strict=True
        ):
            self.backend.write(buffer, rows)
        for buffer, values in zip(self.buffers, self.inputs, strict=True):
            self.backend.write(buffer, values[np.array(positions) % len(values)] * (np.nan if poison else 1))
        (self.store if store_only else self.attend)()
        return self.backend.read(self.out, len(positions))
