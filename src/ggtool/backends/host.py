"""What the back ends in main memory share. Their buffers are NumPy arrays."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ggtool.backends.base import Backend, Item
from ggtool.backends.extents import Extent, HostExtent
from ggtool.backends.ops import Buffer


class HostBackend(Backend):
    def __init__(self, only_count: bool = False) -> None:
        """With `only_count` it can never be loaded, and so can count more than the machine could map."""
        super().__init__()
        self.only_count = only_count

    @abstractmethod
    def _allocate(self, n_bytes: int, item: Item) -> NDArray[np.uint8]:
        """Return zeros that take no memory until they are written."""

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike, item: Item) -> NDArray[Any]:
        n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        self.ledger[item] += n_bytes
        if self.only_count:
            return np.broadcast_to(np.zeros((), dtype), shape)
        return self._allocate(n_bytes, item).view(dtype).reshape(shape)

    def buffer(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32, item: Item = "scratch") -> Buffer:
        return Buffer(shape, self.zeros(shape, dtype, item))

    def write(self, buffer: Buffer, rows: Sequence[Any] | NDArray[Any]) -> None:
        target = buffer.handle[: len(rows)]
        if isinstance(rows, np.ndarray) and rows.dtype.names and rows.dtype == target.dtype:
            target, rows = target.view(f"V{rows.itemsize}"), rows.view(f"V{rows.itemsize}")  # or each field is a pass
        target[:] = rows

    def read(self, buffer: Buffer, n_rows: int) -> NDArray[Any]:
        return np.array(buffer.handle[:n_rows])

    def row_extent(self, buffer: Buffer, row: int) -> Extent:
        return HostExtent(buffer.handle[row])
