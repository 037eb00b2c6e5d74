"""The launch that writes the KV cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from ggtool.backends import ops
from ggtool.backends.gpu.arguments import Floats, Ints, Memory, OutFloats, OutWords, Region, Structure
from ggtool.backends.gpu.device import Launch
from ggtool.backends.gpu.layouts import element_bits, padded_head_size
from ggtool.backends.gpu.lowering.context import Context

_THREADS = 128


@dataclass(frozen=True)
class Cache(Structure):
    fast: OutWords
    slow: OutWords
    vram_cells: int
    n_cells: int
    n_heads: int

    @staticmethod
    def of(cache: ops.KvCache, slow: Region | None) -> "Cache":
        return Cache(cache.handle.fast, slow, cache.shape.vram_cells, cache.shape.n_cells, cache.shape.n_heads)


@dataclass(frozen=True)
class StoreKvArguments(Structure):
    n_rows: Ints
    positions: Ints
    slots: Ints
    q: Floats
    k: Floats
    v: Floats
    q_norm: Floats
    k_norm: Floats
    turns: Annotated[Memory, "const u64"]
    places: Ints
    axes: Ints
    queries: OutFloats
    cache: Cache
    recent: OutWords
    n_recent_cells: int
    eps: float
    n_pairs: int
    adjacent_pairs: bool
    gated: bool
    n_heads: int


def cache_macros(shape: ops.KvShape) -> dict[str, int]:
    key_bits, value_bits = element_bits(shape.key_type), element_bits(shape.value_type)
    return {"HEAD_SIZE": shape.head_size, "KEY_BITS": key_bits, "VALUE_BITS": value_bits}


def store_kv(op: ops.StoreKv, context: Context) -> Iterator[Launch]:
    shape = op.cache.shape
    n_heads = op.queries.shape[1] // shape.head_size
    yield Launch(
        ("kv_cache.h", "store_kv.cl"),
        cache_macros(shape),
        "store_kv",
        (n_heads + 2 * shape.n_heads, context.width(op.n_rows, op.queries), 1),
        _THREADS,
        4 * (padded_head_size(shape) + _THREADS + 16),
        StoreKvArguments.from_op(
            op,
            cache=Cache.of(op.cache, op.cache.handle.slow),
            recent=op.recent.handle.fast if op.recent else None,
            n_recent_cells=op.recent.shape.n_cells if op.recent else 0,
            n_pairs=op.turns.shape[0],
            adjacent_pairs=op.pairs == "adjacent",
            n_heads=n_heads,
        ),
    )
