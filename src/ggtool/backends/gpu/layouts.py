"""How matrices, activations and caches lie in GPU memory. The headers in `kernels/` describe them."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

from ggtool import _native
from ggtool.backends.gpu.arguments import Region, View
from ggtool.backends.gpu.device import Api
from ggtool.backends.ops import KvShape
from ggtool.formats.tensors import Q3_0, TensorType
from ggtool.rounding import ceil_div, round_up

ROW_PADDING = 64  # activations fill the widest tile


class ActivationForm(NamedTuple):
    group_size: int  # 0 for floats
    in_fragments: bool
    zero: int  # of the weights, which fragments take into account


@dataclass(frozen=True)
class WeightLayout:
    """The fields of `GpuLayout` in `native/repack/repack.h`, and whether the device then reorders the matrix."""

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
    in_fragments: int = 0

    def panel_bytes(self, n_columns: int) -> int:
        return 4 * self.unit_words * ceil_div(n_columns, self.unit_columns)

    @cached_property
    def macros(self) -> dict[str, int]:
        integer_names = ("base3", "bits", "group_size", "zero", "n_terms", "float_terms", "in_fragments")
        names = ("float_bits", "is_bfloat") if self.float_bits else integer_names
        return {name.upper(): int(getattr(self, name)) for name in names}

    @property
    def activation_form(self) -> ActivationForm:
        return ActivationForm(self.group_size, bool(self.in_fragments), self.zero * self.in_fragments)


@cache
def weight_layout(kind: TensorType, api: Api | None = None) -> WeightLayout:
    """Return a type's layout; with no API, as it is repacked. CUDA reorders ternary types, Q4_0 and Q8_0 further."""
    layout = WeightLayout(*_native.gpu_layout(kind.ggml_id))
    has_one_scale = layout.n_terms == 1 and not layout.float_terms
    return replace(layout, in_fragments=api == "cuda" and layout.bits in (2, 4, 8) and has_one_scale)


@dataclass(frozen=True)
class StoredMatrix:
    region: Region
    layout: WeightLayout
    n_bytes: int
    offset: int = 0  # in the region

    @property
    def start(self) -> View:
        return View(self.region, self.offset)

    @property
    def n_units(self) -> int:
        """The number of units in all its panels."""
        return self.n_bytes // (4 * self.layout.unit_words)


@dataclass(frozen=True)
class ActivationRows:
    max_rows: int
    stride: int  # in columns
    form: ActivationForm
    values: Region
    terms: Region | None


@dataclass(frozen=True)
class CacheRegions:
    fast: Region
    slow: Region | None
    staging: Region | None  # device memory for a copy of `slow`, which layers take turns in


@dataclass(frozen=True)
class StateRegions:
    n_slots: int
    state: Region
    history: Region


def element_bits(kind: TensorType) -> int:
    return {"F32": 32, "F16": 16, "Q8_0": 8, "Q4_0": 4, "Q3_0": 3}[kind.name]


def padded_head_size(shape: KvShape) -> int:
    return round_up(shape.head_size, 32)


def head_bytes(kind: TensorType, shape: KvShape) -> int:
    alignment = 4 if shape.key_type == shape.value_type == Q3_0 else 16
    return round_up(kind.row_bytes(padded_head_size(shape)), alignment)


def cell_bytes(shape: KvShape) -> int:
    """Return the bytes of one position's keys and values in one layer."""
    return shape.n_heads * (head_bytes(shape.key_type, shape) + head_bytes(shape.value_type, shape))
