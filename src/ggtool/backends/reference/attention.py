"""RoPE, the KV cache and attention."""

import numpy as np

from ggtool.backends import ops
from ggtool.backends.recent_ring import recent_start
from ggtool.backends.reference import q3_0
from ggtool.backends.reference.linear import Floats, live, rms_norm, sigmoid
from ggtool.formats.tensors import FLOAT_TYPES, Q3_0, TensorType
from ggtool.weights import codecs
from ggtool.weights.hadamard import hadamard


def _rotate(heads: Floats, kind: TensorType) -> Floats:
    """Rotate heads into the basis that a cache of `kind` uses, or back out of it."""
    size = heads.shape[-1]
    return heads if kind in FLOAT_TYPES else hadamard(heads, size & -size)


def _as_stored(heads: Floats, kind: TensorType) -> Floats:
    rotated = _rotate(heads, kind).astype(np.float32)
    if kind == Q3_0:
        return q3_0.rounded(rotated)
    if np.isfinite(rotated).all():
        try:
            return codecs.decode(codecs.encode(rotated, kind), kind).reshape(heads.shape)
        except OverflowError:
            pass
    return rotated * np.nan


def _rope(heads: Floats, row: int, op: ops.StoreKv) -> Floats:
    places = op.places.handle[row, op.axes.handle] if op.places and op.axes else op.positions.handle[row]
    angles = places * (op.turns.handle * (2 * np.pi / 2.0**64))
    n = len(angles)
    first, second = (slice(0, 2 * n, 2), slice(1, 2 * n, 2)) if op.pairs == "adjacent" else (slice(n), slice(n, 2 * n))
    turned = heads.copy()
    turned[:, first] = heads[:, first] * np.cos(angles) - heads[:, second] * np.sin(angles)
    turned[:, second] = heads[:, first] * np.sin(angles) + heads[:, second] * np.cos(angles)
    return turned


def store_kv(op: ops.StoreKv) -> None:
    shape = op.cache.shape
    size = shape.head_size
    for row in range(live(op.n_rows).stop):
        position = op.positions.handle[row]
        q = op.q.handle[row].reshape(-1, 1 + op.gated, size)[:, 0]
        q = _rope(rms_norm(q, op.q_norm, op.eps), row, op)
        k = _rope(rms_norm(op.k.handle[row].reshape(-1, size), op.k_norm, op.eps), row, op)
        op.queries.handle[row] = _rotate(q, shape.key_type).ravel() / np.sqrt(size)
        for cache in filter(None, (op.cache, op.recent)):
            keys, values = cache.handle[op.slots.handle[row]]
            keys[position] = _as_stored(k, cache.shape.key_type)
            values[position] = _as_stored(op.v.handle[row].reshape(-1, size), cache.shape.value_type)


def attention(op: ops.Attention) -> None:
    shape = op.cache.shape
    for row in range(live(op.n_rows).stop):
        end = (op.lasts or op.positions).handle[row] + 1
        start = max(0, op.positions.handle[row] + 1 - shape.window) if shape.window else 0
        slot, edge = op.slots.handle[row], recent_start(op.positions.handle[row])
        keys, values = seen = op.cache.handle[slot, :, start:end].astype(np.float64)
        if op.recent:
            seen[:, edge:] = op.recent.handle[slot, :, edge:end]
        queries = op.queries.handle[row].reshape(shape.n_heads, -1, shape.head_size)
        scores = np.einsum("hgd,phd->hgp", queries, keys)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed = np.einsum("hgp,phd->hgd", weights / weights.sum(axis=-1, keepdims=True), values)
        out = _rotate(mixed, shape.value_type).reshape(-1, shape.head_size)
        if op.gates:
            out = out * sigmoid(op.gates.handle[row].reshape(-1, 2, shape.head_size)[:, 1])
        op.out.handle[row] = out.ravel()
