"""Any tensor type to floats, and floats to the types that we write.

numba and gguf are slow to import, and a model whose vectors are F32 loads without either.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from ggtool.errors import GgtoolError
from ggtool.formats.tensors import (
    BF16,
    F16,
    F32,
    Q4_0,
    Q8_0,
    RUNNABLE_TYPES,
    TERNARY_TYPES,
    StoredTensor,
    TensorType,
)

Floats = NDArray[np.float32]
# general.file_type, for each type that we write.
FILE_TYPES = {
    "F32": 0, "F16": 1, "BF16": 32, "Q8_0": 7, "Q4_0": 2,
    "PTQ1_0": 143, "PQ2_0": 141, "TQ1_0": 36, "TQ2_0": 37, "Q2_0": 41,
}  # fmt: skip


def require_runnable(tensor: StoredTensor) -> None:
    if tensor.type not in RUNNABLE_TYPES:
        raise GgtoolError(f"{tensor.path}: tensor {tensor.name} has type {tensor.type.name}, which is not supported")


def decode(data: bytes, kind: TensorType) -> Floats:
    """The weights in `data`, flat."""
    if kind in (F32, F16):
        return np.frombuffer(data, np.float32 if kind == F32 else np.float16).astype(np.float32)
    if kind == BF16:
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    if kind in TERNARY_TYPES:
        from ggtool.weights import ternary

        return ternary.unpack(data, kind).values().ravel()
    from gguf import GGMLQuantizationType, quants

    blocks = np.frombuffer(data, np.uint8).reshape(-1, kind.block_bytes)
    return quants.dequantize(blocks, GGMLQuantizationType(kind.ggml_id)).ravel()


def read_floats(tensor: StoredTensor, rows: range | None = None) -> Floats:
    """A run of rows as [rows, columns], or the whole tensor in its own shape."""
    require_runnable(tensor)
    values = decode(tensor.read_rows(rows), tensor.type)
    return values.reshape(tensor.shape if rows is None else (len(rows), tensor.n_columns))


@contextmanager
def _within_f16() -> Iterator[None]:
    try:
        with np.errstate(over="raise"):
            yield
    except FloatingPointError:
        raise OverflowError("it has a value or scale beyond the range of F16") from None


def encode(values: Floats, kind: TensorType) -> bytes:
    """Finite weights as `kind`. Raises OverflowError where that would store an infinity."""
    values = np.ascontiguousarray(values, np.float32)
    if kind == F32:
        return values.tobytes()
    if kind == BF16:
        bits = values.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).tobytes()  # ties to even
    with _within_f16():
        if kind == F16:
            return values.astype(np.float16).tobytes()
        if kind in TERNARY_TYPES:
            from ggtool.weights import ternary

            return ternary.pack(ternary.round_to_trits(values, kind.block_weights), kind)
        from ggtool.weights import integer_blocks

        encoder = {Q8_0: integer_blocks.encode_q8_0, Q4_0: integer_blocks.encode_q4_0}[kind]
        scales, codes = encoder(values.reshape(-1, 32))
        return np.hstack([scales.astype(np.float16).view(np.uint8).reshape(-1, 2), codes]).tobytes()
