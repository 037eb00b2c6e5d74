"""Gated DeltaNet, with a log of uncommitted rows."""

from dataclasses import dataclass, replace

import numpy as np

from ggtool.backends import ops
from ggtool.backends.reference.linear import Floats, live, rms_norm, sigmoid, silu
from ggtool.weights.architecture import DeltaNetShape


@dataclass(frozen=True)
class Token:
    qkv: Floats
    alpha: Floats
    beta: Floats


@dataclass(frozen=True)
class Sequence:
    state: Floats  # [value head, key, value]
    window: Floats  # the last conv_size - 1 committed inputs
    log: tuple[Token, ...] = ()

    @staticmethod
    def empty(shape: DeltaNetShape) -> "Sequence":
        size = shape.head_size
        return Sequence(np.zeros((shape.n_value_heads, size, size)), np.zeros((shape.conv_size - 1, shape.n_channels)))


def _step(op: ops.DeltaNet, sequence: Sequence, token: Token) -> tuple[Sequence, Floats]:
    shape = op.state.shape
    inputs = np.vstack([sequence.window, token.qkv])
    heads = silu((inputs * op.conv.handle).sum(axis=0)).reshape(-1, shape.head_size)
    q, k, v = np.split(heads, [shape.n_key_heads, 2 * shape.n_key_heads])
    key_head = np.arange(shape.n_value_heads) % shape.n_key_heads
    q, k = ((x / np.sqrt((x * x).sum(axis=1, keepdims=True) + op.eps))[key_head] for x in (q, k))
    decay = np.exp(op.a.handle * np.logaddexp(0, token.alpha + op.dt_bias.handle))

    state = sequence.state * decay[:, None, None]
    delta = sigmoid(token.beta)[:, None] * (v - np.einsum("hkv,hk->hv", state, k))
    state += k[:, :, None] * delta[:, None, :]
    return Sequence(state, inputs[1:]), np.einsum("hkv,hk->hv", state, q) / np.sqrt(shape.head_size)


def delta_net(op: ops.DeltaNet) -> None:
    for slot, first_row, n_rows, n_logged, n_commit in op.spans.handle[live(op.n_spans)].tolist():
        committed = op.state.handle[slot] if op.positions.handle[first_row] else Sequence.empty(op.state.shape)
        tokens = committed.log[:n_logged] + tuple(
            Token(*(buffer.handle[row].astype(np.float64) for buffer in (op.qkv, op.alpha, op.beta)))
            for row in range(first_row, first_row + n_rows)
        )
        current = committed
        for index, token in enumerate(tokens):
            current, mixed = _step(op, current, token)
            if index < n_commit:
                committed = current
            if (row := first_row + index - n_logged) >= first_row:
                op.out.handle[row] = rms_norm(mixed, op.norm, op.eps).ravel() * silu(op.z.handle[row])
        op.state.handle[slot] = replace(committed, log=tokens[n_commit:])
