"""Converts a drafter's matrices to the types that CUDA multiplies on matrix units.

The other types take the dot-product kernels, which are slower over a block of rows. Rounding a drafter
again can cost some acceptance, but never changes the text. So drafters are converted, and models are not.
"""

from dataclasses import dataclass, replace

import numpy as np

from ggtool.backends.gpu.layouts import weight_layout
from ggtool.formats.gguf_read import Gguf
from ggtool.formats.tensors import Q4_0, Q4_K, Q8_0, RUNNABLE_TYPES, StoredTensor, TensorType
from ggtool.rewrite.encoding import Encoder, Rewrite
from ggtool.rewrite.source import unchanged
from ggtool.rewrite.type_choice import GATES
from ggtool.weights.architecture import is_matrix
from ggtool.weights.tables import is_table

VERSION = 1  # changes with the types that are chosen, and with the bytes that their encoders give


@dataclass(frozen=True)
class _Converted(StoredTensor):
    """A matrix that lies in its file as `stored_type`, and is converted as it is read."""

    stored_type: TensorType

    def read_rows(self, rows: range | None = None) -> bytes:
        rows = range(self.n_rows) if rows is None else rows
        offset = self.offset + rows.start * self.stored_type.row_bytes(self.n_columns)
        part = StoredTensor(self.name, (len(rows), self.n_columns), self.stored_type, self.path, offset)
        importance = np.ones(self.n_columns, np.float32)  # with any, Q4_0 searches for its scales
        (converted,) = Encoder(str(self.path)).tensors([Rewrite(unchanged(part), self.type, importance)])
        return b"".join(converted.chunks())


def _converted(file: Gguf, tensor: StoredTensor) -> StoredTensor:
    """Return the tensor in the type that it is loaded as.

    Q4_K becomes Q4_0, which has its size: as Q8_0, the 27B's drafter would take 0.8 GB more of the card. Every other
    type has five bits or more, and becomes Q8_0, which keeps the accuracy that its file paid for.
    """
    is_multiplied = is_matrix(tensor) and not is_table(file, tensor.name) and not tensor.name.endswith(GATES)
    if not is_multiplied or tensor.type not in RUNNABLE_TYPES or weight_layout(tensor.type, "cuda").in_fragments:
        return tensor
    kind = Q4_0 if tensor.type == Q4_K else Q8_0
    if tensor.n_columns % kind.block_weights:
        return tensor
    return _Converted(tensor.name, tensor.shape, kind, tensor.path, tensor.offset, tensor.type)


def for_matrix_units(drafter: Gguf) -> Gguf:
    """Return the drafter's header with its new types. No weights are read until its tensors are."""
    return replace(drafter, tensors={name: _converted(drafter, tensor) for name, tensor in drafter.tensors.items()})
