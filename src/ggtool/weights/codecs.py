"""Any tensor type to floats, and floats to the types that we write.

numba and gguf are slow to import, and a model whose vectors are F32 loads without either. Quantized
blocks are decoded by code that the kernels do not share, so that the reference back end can check them.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ggtool import _native
from ggtool.errors import GgtoolError
from ggtool.formats.tensors import BF16, F16, F32, RUNNABLE_TYPES, TERNARY_TYPES, TRIT_TYPES, StoredTensor, TensorType

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Loss:
    """What rounding has cost some weights."""

    error_energy: float = 0.0  # the sum of the squared changes
    energy: float = 0.0  # and of the squared weights

    def __add__(self, other: "Loss") -> "Loss":
        return Loss(self.error_energy + other.error_energy, self.energy + other.energy)

    @property
    def relative_error(self) -> float:
        return math.sqrt(self.error_energy / self.energy) if self.energy else 0.0


def require_runnable(tensor: StoredTensor) -> None:
    if tensor.type not in RUNNABLE_TYPES:
        raise GgtoolError(f"{tensor.path}: tensor {tensor.name} has type {tensor.type.name}, which is not supported")


def require_decodable(tensor: StoredTensor) -> None:
    """A type that no back end runs can still be a source."""
    if tensor.type not in RUNNABLE_TYPES:
        try:
            decode(bytes(tensor.type.block_bytes), tensor.type)
        except NotImplementedError:
            require_runnable(tensor)


def decode(data: bytes, kind: TensorType) -> Floats:
    """The weights in `data`, flat."""
    if kind == F32:
        return np.frombuffer(data, np.float32).copy()
    if kind == F16:
        values = np.empty(len(data) // 2, np.float32)
        _native.widen_halves(np.frombuffer(data, np.uint16), values)
        return values
    if kind == BF16:
        return np.left_shift(np.frombuffer(data, np.uint16), 16, dtype=np.uint32).view(np.float32)
    if kind in TRIT_TYPES:
        from ggtool.weights import ternary

        return ternary.unpack(data, kind).values().ravel()
    from gguf import GGMLQuantizationType, quants

    blocks = np.frombuffer(data, np.uint8).reshape(-1, kind.block_bytes)
    return quants.dequantize(blocks, GGMLQuantizationType(kind.ggml_id)).ravel()


def read_floats(tensor: StoredTensor, rows: range | None = None) -> Floats:
    """A run of rows as [rows, columns], or the whole tensor in its own shape."""
    require_decodable(tensor)
    values = decode(tensor.read_rows(rows), tensor.type)
    return values.reshape(tensor.shape if rows is None else (len(rows), tensor.n_columns))


def _encode_trits(rows: Floats, kind: TensorType) -> tuple[bytes, Loss]:
    from ggtool.weights import ternary

    with np.errstate(over="ignore", invalid="ignore"):  # either shows in the loss
        trits = ternary.round_to_trits(rows, kind.block_weights)
        changes = trits.values().reshape(rows.shape) - rows
        loss = Loss(*(float(np.square(x, dtype=np.float64).sum()) for x in (changes, rows)))
    return ternary.pack(trits, kind), loss


def encode_with_loss(values: Floats, kind: TensorType, importance: Floats | None = None) -> tuple[bytes, Loss]:
    """`importance` says how much an error costs in each column, to the types that search for their scales.

    Raises OverflowError rather than store a NaN or an infinity.
    """
    rows = np.ascontiguousarray(values, np.float32).reshape(-1, values.shape[-1])
    if rows.shape[1] % kind.block_weights:
        raise ValueError(f"rows of {rows.shape[1]} are not whole blocks of {kind.name}")
    if kind in TERNARY_TYPES:
        data, loss = _encode_trits(rows, kind)
    else:
        blocks = np.empty((len(rows), kind.row_bytes(rows.shape[1])), np.uint8)
        loss = Loss(*_native.encode_rows(kind.ggml_id, rows, importance, blocks))
        data = blocks.tobytes()
    if math.isfinite(loss.error_energy):
        return data, loss
    if np.isfinite(rows).all():
        raise OverflowError(f"has a value or scale beyond the range of {kind.name}")
    raise OverflowError("holds NaN or infinity")


def encode(values: Floats, kind: TensorType) -> bytes:
    return encode_with_loss(values, kind)[0]
