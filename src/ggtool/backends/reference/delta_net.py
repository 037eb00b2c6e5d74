"""Gated DeltaNet, with a log of uncommitted rows."""

import numpy as np

from ggtool.backends import ops
from ggtool.backends.reference.linear import Floats, live, rms_norm, sigmoid, silu


def _step(op: ops.DeltaNet, state: Floats, window: Floats) -> tuple[Floats, Floats]:
    """The next state and the output, for the last token of `window`."""
    shape = op.state.shape
    heads = silu((window[:, : shape.n_channels] * op.conv.handle).sum(axis=0)).reshape(-1, shape.head_size)
    alpha, beta = window[-1, shape.n_channels :].reshape(2, -1)
    q, k, v = np.split(heads, [shape.n_key_heads, 2 * shape.n_key_heads])
    key_head = np.arange(shape.n_value_heads) % shape.n_key_heads
    q, k = ((x / np.sqrt((x * x).sum(axis=1, keepdims=True) + op.eps))[key_head] for x in (q, k))
    decay = np.exp(op.a.handle * np.logaddexp(0, alpha + op.dt_bias.handle))

    state = state * decay[:, None, None]
    delta = sigmoid(beta)[:, None] * (v - np.einsum("hkv,hk->hv", state, k))
    state += k[:, :, None] * delta[:, None, :]
    return state, np.einsum("hkv,hk->hv", state, q) / np.sqrt(shape.head_size)


def delta_net(op: ops.DeltaNet) -> None:
    n_taps = op.state.shape.conv_size
    for slot, first_row, n_rows, n_logged, n_commit in op.spans.handle[live(op.n_spans)].tolist():
        committed, history = (array[slot] for array in op.state.handle)
        if op.positions.handle[first_row] == 0:
            committed[:] = history[:] = 0
        fresh = np.hstack([buffer.handle[first_row : first_row + n_rows] for buffer in (op.qkv, op.alpha, op.beta)])
        inputs, state = np.vstack([history[: n_taps - 1 + n_logged], fresh]), committed
        for index in range(n_logged + n_rows):
            state, mixed = _step(op, state, inputs[index : index + n_taps])
            if index < n_commit:
                committed[:] = state
            if (row := first_row + index - n_logged) >= first_row:
                op.out.handle[row] = rms_norm(mixed, op.norm, op.eps).ravel() * silu(op.z.handle[row])
        history[: len(inputs) - n_commit] = inputs[n_commit:]
