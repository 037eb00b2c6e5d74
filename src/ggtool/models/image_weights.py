"""The image encoder's matrices and biases, in the shapes and types that it multiplies."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf
from ggtool.formats.tensors import FLOAT_TYPES, Q8_0, StoredTensor
from ggtool.rounding import round_up
from ggtool.weights.codecs import encode, read_floats, require_runnable

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class _Derived(StoredTensor):
    """A matrix that is made from one in the file as it is read."""

    make: Callable[[], bytes]

    def read_rows(self, rows: range | None = None) -> bytes:
        rows = range(self.n_rows) if rows is None else rows
        return self.make()[rows.start * self.row_bytes : rows.stop * self.row_bytes]


@dataclass(frozen=True)
class Affine:
    """A matrix, and the call that reads its bias."""

    matrix: StoredTensor
    read_bias: Callable[[], Floats] | None

    def with_rows(self, runs: list[range], n_zeros: int = 0) -> "Affine":
        """Return the outputs in `runs`, and then that many more which are always zero."""
        old, read_bias = self.matrix, self.read_bias
        assert read_bias
        shape = (sum(map(len, runs)) + n_zeros, old.n_columns)

        def make() -> bytes:
            return b"".join(map(old.read_rows, runs)) + bytes(n_zeros * old.row_bytes)

        matrix = _Derived(old.name, shape, old.type, old.path, old.offset + runs[0].start * old.row_bytes, make)
        return Affine(matrix, lambda: np.pad(read_bias()[np.concatenate(runs)], (0, n_zeros)))

    def in_q8_0(self, n_columns: int) -> "Affine":
        """Return it in Q8_0, with its rows padded to that many columns."""
        old = self.matrix

        def make() -> bytes:
            try:
                return encode(np.pad(read_floats(old), ((0, 0), (0, n_columns - old.n_columns))), Q8_0)
            except OverflowError as error:
                raise GgtoolError(f"{old.path}: tensor {old.name} {error}") from None

        return replace(self, matrix=_Derived(old.name, (old.n_rows, n_columns), Q8_0, old.path, old.offset, make))


def affine(file: Gguf, name: str, suffix: str = "") -> Affine:
    """Return `name`.weight as a matrix, with its bias. A second matrix, which has a suffix, has none."""
    require_runnable(tensor := file.tensors[f"{name}.weight{suffix}"])
    matrix = replace(tensor, shape=(tensor.shape[0], tensor.n_rows * tensor.n_columns // tensor.shape[0]))
    return Affine(matrix, None if suffix else partial(read_floats, file.tensors[f"{name}.bias"]))


def feed_forward(file: Gguf, block: str, may_round: bool) -> tuple[Affine, Affine]:
    """Return a block's `ffn_up` and `ffn_down`.

    A Q8_0 file has `ffn_down` in floats only because its rows are not whole blocks. It is a third of the products, and
    matrix units and integer instructions cannot take it. So the width between the two is padded, and it is rounded too.
    """
    up, down = affine(file, block + "ffn_up"), affine(file, block + "ffn_down")
    width = up.matrix.n_rows
    padded = round_up(width, Q8_0.block_weights)
    if may_round and up.matrix.type == Q8_0 and down.matrix.type in FLOAT_TYPES and padded > width:
        return up.with_rows([range(width)], padded - width), down.in_q8_0(padded)
    return up, down
