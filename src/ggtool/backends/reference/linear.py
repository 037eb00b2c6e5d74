"""Look-ups, norms and matrix products."""

import numpy as np
from numpy.typing import NDArray

from ggtool.backends import ops
from ggtool.weights.hadamard import hadamard

Floats = NDArray[np.floating]
_BLOCK_ROWS = 256  # this many rows of a matrix are converted to float64 at a time, once for the whole batch


def live(count: ops.Buffer) -> slice:
    return slice(0, int(count.handle[0]))


def rms_norm(x: Floats, weight: ops.Buffer | None, eps: float) -> Floats:
    """Along the last axis. Without a weight there is no norm."""
    x = x.astype(np.float64)
    return x if weight is None else np.asarray(x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + eps) * weight.handle)


def sigmoid(x: Floats) -> Floats:
    return np.asarray(1 / (1 + np.exp(-x.astype(np.float64))))


def silu(x: Floats) -> Floats:
    return x * sigmoid(x)


def embed(op: ops.Embed) -> None:
    rows = live(op.n_rows)
    tokens = [max(0, op.choices.handle[~t]["token"]) if op.choices and t < 0 else t for t in op.tokens.handle[rows]]
    x = op.table.handle[tokens].astype(np.float64)
    op.out.handle[rows] = hadamard(x, op.rotation.block_size) * op.rotation.signs.handle if op.rotation else x


def norm(op: ops.Norm) -> None:
    rows = live(op.n_rows)
    op.out.handle[rows, op.column : op.column + op.x.shape[1]] = rms_norm(op.x.handle[rows], op.weight, op.eps)


def layer_norm(op: ops.LayerNorm) -> None:
    rows = live(op.n_rows)
    x = op.x.handle[rows].astype(np.float64)
    op.out.handle[rows] = rms_norm(x - x.mean(axis=-1, keepdims=True), op.weight, op.eps) + op.bias.handle


def gelu(op: ops.Gelu) -> None:
    x = op.x.handle[live(op.n_rows)].astype(np.float64)
    op.x.handle[live(op.n_rows)] = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def pick_columns(op: ops.PickColumns) -> None:
    rows, is_picked = live(op.n_rows), op.columns.handle != ops.NO_COLUMN
    op.out.handle[rows] = np.where(is_picked, op.scale * op.x.handle[rows][:, op.columns.handle * is_picked], 0)


def copy_rows(op: ops.CopyRows) -> None:
    for row in range(live(op.n_rows).stop):
        source = op.source_rows.handle[row] if op.source_rows else row
        target = op.target_rows.handle[row] if op.target_rows else row
        columns = slice(op.column, op.column + op.source.shape[1])
        op.target.handle[target, columns] = op.source.handle[source] if source >= 0 else 0


def block_conv(op: ops.BlockConv) -> None:
    for row in range(live(op.n_rows).stop):
        extra = op.extra.handle[row].reshape(2, op.n_taps, op.n_groups).astype(np.float64)
        taps = (op.base.handle + extra.repeat(op.x.shape[1] // op.n_groups, axis=2))[op.side]
        own = [j for j in range(min(op.n_taps, row + 1)) if op.slots.handle[row - j] == op.slots.handle[row]]
        mixed = sum(taps[j] * op.x.handle[row - j] for j in own)
        op.out.handle[row] = mixed + (op.out.handle[row] if op.accumulate else 0)


def prepare(op: ops.Prepare) -> None:
    rows = live(op.n_rows)
    x = rms_norm(op.x.handle[rows], op.norm, op.eps)
    if rotation := op.rotation:
        ordered = x[:, rotation.order.handle] if rotation.order else x
        x = hadamard(ordered * rotation.signs.handle, rotation.block_size)
    op.out.handle[rows] = x


def _multiply(product: ops.Product, rows: slice) -> Floats:
    # einsum, since the order of a BLAS sum depends on its threads and on the number of rows.
    out = np.empty((rows.stop, product.matrix.spec.n_rows))
    for first in range(0, out.shape[1], _BLOCK_ROWS):
        block = slice(first, first + _BLOCK_ROWS)
        weights = product.matrix.handle[block].astype(np.float64)
        for row, x in enumerate(product.x.handle[rows]):
            out[row, block] = np.einsum("ij,j->i", weights, x)
    return out + product.bias.handle if product.bias else out


def mat_mul(op: ops.MatMul) -> None:
    rows = live(op.n_rows)
    for product, out in zip(op.products, op.outs, strict=True):
        out.handle[rows] = _multiply(product, rows) + (out.handle[rows] if op.accumulate else 0)


def swi_glu(op: ops.SwiGlu) -> None:
    rows = live(op.n_rows)
    op.out.handle[rows] = silu(_multiply(op.gate, rows)) * _multiply(op.up, rows)
