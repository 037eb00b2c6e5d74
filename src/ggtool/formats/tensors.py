"""Tensor types, and where a tensor's bytes are, for either file format."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from ggtool.errors import GgtoolError

CHUNK_BYTES = 4 << 20


@dataclass(frozen=True)
class TensorType:
    name: str
    ggml_id: int
    block_weights: int
    block_bytes: int
    legacy_id: int | None = field(default=None, compare=False)  # what an older file's header calls this type

    def row_bytes(self, n_columns: int) -> int:
        return n_columns // self.block_weights * self.block_bytes


F32 = TensorType("F32", 0, 1, 4)
F16 = TensorType("F16", 1, 1, 2)
BF16 = TensorType("BF16", 30, 1, 2)
I32 = TensorType("I32", 26, 1, 4)
I64 = TensorType("I64", 27, 1, 8)
Q4_0 = TensorType("Q4_0", 2, 32, 18)
Q5_0 = TensorType("Q5_0", 6, 32, 22)
Q5_1 = TensorType("Q5_1", 7, 32, 24)
Q8_0 = TensorType("Q8_0", 8, 32, 34)
Q4_K = TensorType("Q4_K", 12, 256, 144)
Q5_K = TensorType("Q5_K", 13, 256, 176)
Q6_K = TensorType("Q6_K", 14, 256, 210)
TQ1_0 = TensorType("TQ1_0", 34, 256, 54)
TQ2_0 = TensorType("TQ2_0", 35, 256, 66)
Q1_0 = TensorType("Q1_0", 41, 128, 18)
Q2_0 = TensorType("Q2_0", 42, 64, 18)
PQ2_0 = TensorType("PQ2_0", 142, 128, 34)
PTQ1_0 = TensorType("PTQ1_0", 143, 128, 28)
LEGACY_Q2_0 = replace(PQ2_0, legacy_id=Q2_0.ggml_id)
Q3_0 = TensorType("Q3_0", -1, 32, 14)  # ours, for caches alone. A file's ids are unsigned, so none can name it

FLOAT_TYPES = (F32, F16, BF16)
INDEX_TYPES = (I64, I32)  # of a drafter's table of token ids
TERNARY_TYPES = (PTQ1_0, PQ2_0, TQ1_0, TQ2_0, Q2_0)
TRIT_TYPES = (*TERNARY_TYPES, Q1_0)  # Q1_0 has no zeros, and is only read
RUNNABLE_TYPES = (*FLOAT_TYPES, Q8_0, Q4_0, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K, *TRIT_TYPES)
CACHE_TYPES = (F32, F16, Q8_0, Q4_0, Q3_0)
_BY_ID = {kind.ggml_id: kind for kind in (*RUNNABLE_TYPES, *INDEX_TYPES)}


def type_by_id(ggml_id: int) -> TensorType | None:
    """Look up any ggml type by its id. Those that no back end runs can still be listed and copied."""
    if ggml_id in _BY_ID:
        return _BY_ID[ggml_id]
    from gguf.constants import GGML_QUANT_SIZES

    for kind, sizes in GGML_QUANT_SIZES.items():
        if kind == ggml_id:
            return TensorType(kind.name, ggml_id, *sizes)
    return None


@dataclass(frozen=True)
class TensorSpec:
    """A tensor's name, type and shape. The shape is in NumPy order, row length last; GGUF headers reverse it."""

    name: str
    shape: tuple[int, ...]
    type: TensorType

    @property
    def n_columns(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def n_rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        return self.type.row_bytes(self.n_columns)

    @property
    def n_bytes(self) -> int:
        return self.n_rows * self.row_bytes

    def row_ranges(self, n_weights: int = 1 << 21, multiple: int = 1) -> Iterator[range]:
        """Cut the rows into runs of about `n_weights`, so that memory does not grow with the tensor."""
        step = max(1, n_weights // (max(1, self.n_columns) * multiple)) * multiple
        for start in range(0, self.n_rows, step):
            yield range(start, min(start + step, self.n_rows))


@dataclass(frozen=True)
class StoredTensor(TensorSpec):
    """A tensor that starts `offset` bytes into the file `path`."""

    path: Path
    offset: int

    def read_rows(self, rows: range | None = None) -> bytes:
        rows = range(self.n_rows) if rows is None else rows
        return read_exactly(self.path, self.offset + rows.start * self.row_bytes, len(rows) * self.row_bytes)

    def chunks(self) -> Iterator[bytes]:
        return read_chunks(self.path, self.offset, self.n_bytes)


def read_exactly(path: Path, offset: int, n_bytes: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        data = file.read(n_bytes)
    if len(data) != n_bytes:
        raise GgtoolError(f"{path}: the file shrank while it was being read")
    return data


def read_chunks(path: Path, offset: int, n_bytes: int) -> Iterator[bytes]:
    for start in range(0, n_bytes, CHUNK_BYTES):
        yield read_exactly(path, offset + start, min(CHUNK_BYTES, n_bytes - start))
