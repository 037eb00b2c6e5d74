"""Launches for the KV cache and attention, including the staging of a cache's slow tier."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from ggtool.backends import ops
from ggtool.backends.gpu.context import Context
from ggtool.backends.gpu.device import Copy, Launch, Region, Source, Step
from ggtool.backends.gpu.layouts import cell_bytes, element_bits, padded_head_size, region_of
from ggtool.formats.tensors import F32
from ggtool.rounding import ceil_div

_THREADS = 128
MAX_ROWS_TO_SPLIT = 16  # more rows fill the device by themselves, and their parts would take too much memory
# Rows times positions in one launch. A display driver resets a device that is busy for about two seconds.
MAX_LAUNCH_PAIRS = 1 << 22


def count_splits(n_positions: int, window: int) -> int:
    """The most splits that the rows of one tile can see. `kernels/attention.h` defines them."""
    if window:
        # A tile spans up to 64 rows, each may see 64 ahead, and both ends may cut a split.
        return min(n_positions, window + 128) // 256 + 2
    level = max(0, (n_positions - 1).bit_length() - 13)
    return 32 * level + ((n_positions - 1) >> level) // 128 + 1


def _widest_split(n_positions: int, window: int) -> int:
    return 256 if window else 128 << max(0, (n_positions - 1).bit_length() - 13)


@dataclass(frozen=True)
class _Kernel:
    source: Source
    name: str
    n_queries: int  # that a group takes
    shared_bytes: int
    extra_arguments: tuple[int, ...] = ()


def _source(shape: ops.KvShape, *files: str, **macros: int) -> Source:
    sizes = {
        "HEAD_SIZE": shape.head_size,
        "KEY_BITS": element_bits(shape.key_type),
        "VALUE_BITS": element_bits(shape.value_type),
    }
    return Source(("kv_cache.h", *files), tuple((sizes | macros).items()))


def _kernel(shape: ops.KvShape, n_queries: int, has_matrix_units: bool) -> _Kernel:
    """The family depends only on the model and the device, because the two round differently."""
    size = padded_head_size(shape)
    if has_matrix_units and size <= 256 and F32 not in (shape.key_type, shape.value_type):
        n_warps = min(4, ceil_div(n_queries, 16))
        source = _source(shape, "attention.h", "attention_mma.cu")
        return _Kernel(source, "attention_mma", 16 * n_warps, 2 * (32 + 16 * n_warps) * (size + 8), (n_warps,))
    n_tiled = 8 if n_queries <= 8 or size > 256 else 16
    source = _source(shape, "attention.h", "attention.cl", QUERIES=n_tiled)
    return _Kernel(source, "attention", n_tiled, 4 * n_tiled * (size + _THREADS + 1 + 3 + 3))


def _cache_arguments(cache: ops.KvCache, slow: Region | None) -> tuple[Region | int | None, ...]:
    return cache.handle.fast, slow, cache.shape.n_fast, cache.shape.n_cells, cache.shape.n_heads


def store_kv(op: ops.StoreKv, context: Context) -> Iterator[Launch]:
    shape = op.cache.shape
    n_heads = op.queries.shape[1] // shape.head_size
    yield Launch(
        _source(shape, "store_kv.cl"),
        "store_kv",
        (n_heads + 2 * shape.n_heads, context.width(op.n_rows, op.queries), 1),
        _THREADS,
        4 * (padded_head_size(shape) + _THREADS + 16),
        (
            *map(region_of, (op.n_rows, op.positions, op.slots, op.q, op.k, op.v, op.q_norm, op.k_norm)),
            *(float(op.eps), region_of(op.turns), op.turns.shape[0], int(op.pairs == "adjacent"), int(op.gated)),
            *(n_heads, region_of(op.queries), *_cache_arguments(op.cache, op.cache.handle.slow)),
        ),
    )


def scratch(op: ops.Attention) -> dict[Hashable, int]:
    shape, (max_rows, n_columns) = op.cache.shape, op.queries.shape
    most_splits = count_splits(shape.n_positions, shape.window)
    n_parts = max(max_rows, min(max_rows, MAX_ROWS_TO_SPLIT) * most_splits) * (n_columns // shape.head_size)
    return {"large": 4 * n_parts * (4 + padded_head_size(shape))}


def _stage(cache: ops.KvCache, depths: dict[int, int]) -> Iterator[Copy]:
    """The copy engine reads host memory faster than a kernel does, and reads each row only once."""
    shape, regions = cache.shape, cache.handle
    n_slow, row_bytes = shape.n_cells - shape.n_fast, cell_bytes(shape)
    for slot, depth in depths.items():
        if regions.staging and depth > shape.n_fast:
            yield Copy(regions.slow, regions.staging, slot * n_slow * row_bytes, (depth - shape.n_fast) * row_bytes)


def attention(op: ops.Attention, context: Context) -> Iterator[Step]:
    shape, regions, parts = op.cache.shape, op.cache.handle, context.scratch["large"]
    width, depth = context.width(op.n_rows, op.queries), max(context.depths.values())
    n_heads = op.queries.shape[1] // shape.head_size
    n_queries = width * n_heads // shape.n_heads
    kernel = _kernel(shape, n_queries, context.device.has_matrix_units)
    n_splits = count_splits(depth, shape.window)
    n_parts = n_splits if width <= MAX_ROWS_TO_SPLIT else 1
    step = n_splits if n_parts > 1 else max(1, MAX_LAUNCH_PAIRS // (width * _widest_split(depth, shape.window)))

    yield from _stage(op.cache, context.depths)
    for first_split in range(0, n_splits, step):
        yield Launch(
            kernel.source,
            kernel.name,
            (ceil_div(n_queries, kernel.n_queries), shape.n_heads, n_parts),
            _THREADS,
            kernel.shared_bytes,
            (
                *map(region_of, (op.n_rows, op.positions, op.lasts or op.positions, op.slots, op.queries)),
                *(n_heads, shape.window, first_split, 1 if n_parts > 1 else step, n_parts, parts),
                *_cache_arguments(op.cache, regions.staging or regions.slow),
                *kernel.extra_arguments,
            ),
        )
    yield Launch(
        _source(shape, "attention.h", "attention_finish.cl"),
        "attention_finish",
        (n_heads, width, 1),
        _THREADS,
        4 * shape.head_size,
        (
            region_of(op.n_rows),
            region_of(op.positions),
            region_of(op.lasts or op.positions),
            parts,
            n_parts,
            n_heads,
            shape.window,
            region_of(op.gates),
            region_of(op.out),
        ),
    )
