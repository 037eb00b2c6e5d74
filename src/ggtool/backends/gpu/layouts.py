"""How matrices, activations and caches lie in GPU memory. `kernels/weights.h` and `kv_cache.h` describe them."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from ggtool import _native
from ggtool.backends.gpu.device import Region, Source
from ggtool.backends.ops import Buffer, KvShape
from ggtool.formats.tensors import TensorType
from ggtool.rounding import ceil_div, round_up

ROW_PADDING = 64  # activations fill the widest tile


@dataclass(frozen=True)
class WeightLayout:
    """The fields of `GpuLayout` in `native/repack.h`."""

    float_bits: int
    is_bfloat: int
    base3: int
    bits: int
    group_size: int
    zero: int
    n_terms: int
    float_terms: int
    unit_columns: int
    unit_words: int

    def panel_bytes(self, n_columns: int) -> int:
        return 4 * self.unit_words * ceil_div(n_columns, self.unit_columns)

    def source(self, *files: str) -> Source:
        integer_names = ("base3", "bits", "group_size", "zero", "n_terms", "float_terms")
        names = ("float_bits", "is_bfloat") if self.float_bits else integer_names
        return Source(("weights.h", *files), tuple((name.upper(), getattr(self, name)) for name in names))


@cache
def weight_layout(kind: TensorType) -> WeightLayout:
    return WeightLayout(*_native.gpu_layout(kind.ggml_id))


@dataclass(eq=False)
class Array:
    """A buffer's handle. Launches are sized from `written`, the host's copy of a small index buffer."""

    region: Region
    dtype: np.dtype[Any]
    written: list[Any]


def region_of(buffer: Buffer | None) -> Region | None:
    return buffer.handle.region if buffer else None


@dataclass(frozen=True)
class ActivationRows:
    max_rows: int
    stride: int  # in columns
    group_size: int  # 0 for floats
    values: Region
    terms: Region | None


@dataclass(frozen=True)
class CacheRegions:
    fast: Region
    slow: Region | None
    staging: Region | None  # device memory for a copy of `slow`, which every layer shares


@dataclass(frozen=True)
class StateRegions:
    n_slots: int
    state: Region
    history: Region


def element_bits(kind: TensorType) -> int:
    return {"F32": 32, "F16": 16, "Q8_0": 8, "Q4_0": 4}[kind.name]


def padded_head_size(shape: KvShape) -> int:
    return round_up(shape.head_size, 32)


def cell_bytes(shape: KvShape) -> int:
    """One position's keys and values, in one layer."""
    return shape.n_heads * sum(
        round_up(kind.row_bytes(padded_head_size(shape)), 16) for kind in (shape.key_type, shape.value_type)
    )
