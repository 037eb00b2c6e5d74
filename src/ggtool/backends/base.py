"""What a back end provides."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ggtool import system
from ggtool.backends.ops import Activations, Buffer, KvCache, KvShape, Matrix, Op, RecurrentState
from ggtool.errors import GgtoolError
from ggtool.formats.tensors import StoredTensor, TensorType
from ggtool.progress import byte_progress, format_bytes
from ggtool.weights.architecture import DeltaNetShape

Program = Callable[[], None]


class Backend(ABC):
    """Owns device memory and runs step programs, for one thread at a time.

    Everything is allocated first and `load_weights` comes last, so that a model which cannot fit
    is refused before its file is read.
    """

    name: str
    description: str  # for people: what it runs on

    @abstractmethod
    def buffer(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Buffer:
        """Zeros."""

    @abstractmethod
    def write(self, buffer: Buffer, rows: Sequence[Any] | NDArray[Any]) -> None:
        """Replace the first rows."""

    @abstractmethod
    def read(self, buffer: Buffer, n_rows: int) -> NDArray[Any]:
        """A copy of the first rows."""

    @abstractmethod
    def matrix(self, tensor: StoredTensor) -> Matrix:
        """Room for a matrix, which `load_weights` fills."""

    @abstractmethod
    def load_weights(self) -> None: ...

    @abstractmethod
    def activation_form(self, weight_type: TensorType) -> Hashable:
        """Weight types with equal forms can read the same activations."""

    @abstractmethod
    def activations(self, weight_type: TensorType, max_rows: int, n_columns: int) -> Activations: ...

    @abstractmethod
    def kv_cache(self, shape: KvShape) -> KvCache: ...

    @abstractmethod
    def recurrent_state(self, shape: DeltaNetShape, n_slots: int, max_logged: int) -> RecurrentState: ...

    @abstractmethod
    def compile(self, ops: Sequence[Op], /) -> Program: ...

    def constant(self, values: NDArray[Any]) -> Buffer:
        buffer = self.buffer(values.shape, values.dtype)
        self.write(buffer, values)
        return buffer


class HostBackend(Backend):
    """A back end in main memory, whose buffers are NumPy arrays."""

    def __init__(self) -> None:
        self.allocated_bytes = 0
        self._limit_bytes = system.memory_bytes()
        self._unloaded: list[tuple[StoredTensor, NDArray[Any]]] = []

    @abstractmethod
    def _allocate(self, n_bytes: int) -> NDArray[np.uint8]:
        """Zeros that take no memory until they are written."""

    @abstractmethod
    def _matrix_storage(self, tensor: StoredTensor) -> NDArray[Any]: ...

    @abstractmethod
    def _load_rows(self, tensor: StoredTensor, rows: range, storage: NDArray[Any]) -> None: ...

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
        n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        self.allocated_bytes += n_bytes
        if n_bytes > self._limit_bytes:
            raise self._too_large("at least ")
        return self._allocate(n_bytes).view(dtype).reshape(shape)

    def _too_large(self, bound: str = "") -> GgtoolError:
        return GgtoolError(
            f"the model and its context need {bound}{format_bytes(self.allocated_bytes)} on the {self.name} back end, "
            f"and this machine has {format_bytes(self._limit_bytes)}; "
            "lower -c, or quantize the cache with -ctk and -ctv"
        )

    def buffer(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Buffer:
        return Buffer(shape, self.zeros(shape, dtype))

    def write(self, buffer: Buffer, rows: Sequence[Any] | NDArray[Any]) -> None:
        buffer.handle[: len(rows)] = rows

    def read(self, buffer: Buffer, n_rows: int) -> NDArray[Any]:
        return np.array(buffer.handle[:n_rows])

    def matrix(self, tensor: StoredTensor) -> Matrix:
        storage = self._matrix_storage(tensor)
        self._unloaded.append((tensor, storage))
        return Matrix(tensor, storage)

    def load_weights(self) -> None:
        if self.allocated_bytes > self._limit_bytes:
            raise self._too_large()
        with byte_progress("loading", sum(tensor.n_bytes for tensor, _ in self._unloaded)) as advance:
            for tensor, storage in self._unloaded:
                for rows in tensor.row_ranges(n_weights=1 << 24, multiple=64):  # whole panels
                    self._load_rows(tensor, rows, storage)
                    advance(len(rows) * tensor.row_bytes)
        self._unloaded.clear()
