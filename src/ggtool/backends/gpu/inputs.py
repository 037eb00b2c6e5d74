"""Buffers on a GPU. Those that only the host writes lie together, and go to the device in one upload."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggtool.backends.gpu.arguments import Region, View
from ggtool.rounding import round_up


@dataclass(eq=False)
class Array(View):
    """A buffer's handle."""

    dtype: np.dtype[Any]


@dataclass(eq=False)
class InputArray(Array):
    """No kernel writes it, so launches may be sized from `mirror`, the host's copy. `load` makes that."""

    inputs: "Inputs"
    mirror: NDArray[Any] = field(init=False)


class Inputs:
    def __init__(self) -> None:
        self.region = Region(0)
        self.mirror = np.zeros(0, np.uint8)
        self._arrays: list[tuple[InputArray, tuple[int, ...]]] = []

    def add(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> InputArray:
        array = InputArray(self.region, self.region.n_bytes, dtype, self)
        self.region.n_bytes += round_up(math.prod(shape) * dtype.itemsize, 16)
        self._arrays.append((array, shape))
        return array

    def load(self) -> None:
        self.mirror = np.zeros(self.region.n_bytes, np.uint8)
        for array, shape in self._arrays:
            array.mirror = np.ndarray(shape, array.dtype, self.mirror, array.offset)
