"""Ranges of a back end's memory, which the prompt cache copies to the host and back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
# Saved slots and the disk cache hold these bytes. Raise this when a back end lays out a cache or a state
# differently, or computes other bits into one: older states are then read again from their tokens.
LAYOUT_VERSION = 1


class Extent(Protocol):
    @property
    def n_bytes(self) -> int: ...

    def copy_to(self, data: Bytes) -> None: ...

    def copy_from(self, data: Bytes) -> None: ...


@dataclass(frozen=True)
class HostExtent:
    view: NDArray[Any]

    @property
    def n_bytes(self) -> int:
        return self.view.nbytes

    def copy_to(self, data: Bytes) -> None:
        data.view(self.view.dtype).reshape(self.view.shape)[...] = self.view

    def copy_from(self, data: Bytes) -> None:
        self.view[...] = data.view(self.view.dtype).reshape(self.view.shape)


def size_of(extents: Sequence[Extent]) -> int:
    return sum(extent.n_bytes for extent in extents)


def _parts(extents: Sequence[Extent], data: Bytes) -> Iterator[tuple[Extent, Bytes]]:
    if len(data) != size_of(extents):
        raise ValueError(f"{len(data)} bytes do not fill {size_of(extents)}")
    start = 0
    for extent in extents:
        if extent.n_bytes:
            yield extent, data[start : start + extent.n_bytes]
            start += extent.n_bytes


def save(extents: Sequence[Extent]) -> Bytes:
    data = np.empty(size_of(extents), np.uint8)
    for extent, part in _parts(extents, data):
        extent.copy_to(part)
    return data


def restore(extents: Sequence[Extent], data: Bytes) -> None:
    for extent, part in _parts(extents, data):
        extent.copy_from(part)


def tier_runs(start: int, stop: int, boundary: int, n_cells: int) -> Iterator[tuple[bool, int, int]]:
    """Yield the positions as runs of cells: whether each is in the fast tier, and its bounds within that tier."""
    while start < stop:
        cell = start % n_cells
        is_fast = cell < boundary
        n = min(stop - start, (boundary if is_fast else n_cells) - cell)
        first = cell if is_fast else cell - boundary
        yield is_fast, first, first + n
        start += n
