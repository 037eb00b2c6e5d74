"""The names that `--type` takes. Importing this is cheap."""

from typing import Literal

from ggtool.formats.tensors import RUNNABLE_TYPES, TensorType

_Plain = Literal["F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_K", "Q5_1", "Q5_0", "Q4_K", "Q4_0"]
_Mix = Literal["Q5_K_M", "Q4_K_M"]
_Ternary = Literal["PTQ1_0", "PQ2_0", "TQ1_0", "TQ2_0", "Q2_0"]
DenseType = Literal[_Plain, _Mix]
SingleType = Literal[_Plain, _Ternary]
WeightType = Literal[DenseType, _Ternary]

# general.file_type. llama.cpp has no number for a pure Q4_K or Q5_K; its `_S` mixes are the nearest.
FILE_TYPES = {
    "F32": 0, "F16": 1, "BF16": 32, "Q8_0": 7, "Q5_1": 9, "Q5_0": 8, "Q4_0": 2,
    "Q6_K": 18, "Q5_K": 16, "Q4_K": 14, "Q5_K_M": 17, "Q4_K_M": 15,
    "PTQ1_0": 143, "PQ2_0": 141, "TQ1_0": 36, "TQ2_0": 37, "Q2_0": 41,
}  # fmt: skip


def is_mix(type_name: str) -> bool:
    return type_name.endswith("_M")


def main_type(type_name: str) -> TensorType:
    """For a mix, the type of most of its matrices."""
    return next(kind for kind in RUNNABLE_TYPES if kind.name == type_name.removesuffix("_M"))
