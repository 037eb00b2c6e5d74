"""Bring each cache's slow tier into device memory ahead of its attention, while earlier layers compute.

The copy engine reads host memory faster than a kernel does, and reads each cell only once.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from ggtool.backends import ops
from ggtool.backends.gpu.arguments import Region
from ggtool.backends.gpu.device import Arrival, Copy, Step
from ggtool.backends.gpu.layouts import cell_bytes

T = TypeVar("T")


def _copies(cache: ops.KvCache, lengths: dict[int, int]) -> Iterator[Copy]:
    shape, regions = cache.shape, cache.handle
    n_slow, size = shape.n_cells - shape.vram_cells, cell_bytes(shape)
    for slot, length in lengths.items():
        if regions.staging and length > shape.vram_cells:
            yield Copy(regions.slow, regions.staging, slot * n_slow * size, (length - shape.vram_cells) * size)


def _into_staging(op: ops.StoreKv) -> ops.StoreKv:
    staged = replace(op.cache, handle=replace(op.cache.handle, slow=op.cache.handle.staging))
    return replace(op, cache=staged, recent=None)


def with_staging(nodes: Sequence[T], lengths: dict[int, int]) -> Iterator[T | ops.StoreKv | Step]:
    """Add the copies to the nodes, each as early as its buffer is free. The pass's own rows go to both places."""
    turns: dict[Region, list[ops.KvCache]] = {}  # for each staging buffer, the caches that have yet to use it
    for node in nodes:
        if isinstance(node, ops.Attention) and any(_copies(node.cache, lengths)):
            turns.setdefault(node.cache.handle.staging, []).append(node.cache)

    def start(waiting: Sequence[ops.KvCache]) -> Iterable[Copy]:
        return _copies(waiting[0], lengths) if waiting else ()

    for waiting in turns.values():
        yield from start(waiting)
    for node in nodes:
        match node:
            case ops.StoreKv(cache=cache) if cache in turns.get(cache.handle.staging, ()):
                yield from (Arrival(cache.handle.staging), node, _into_staging(node))
            case ops.Attention(cache=cache) if cache in (waiting := turns.get(cache.handle.staging, [])):
                yield from (Arrival(cache.handle.staging), node)  # in case nothing was stored
                waiting.remove(cache)
                yield from start(waiting)
            case _:
                yield node
