"""DeltaNet and its log: each kernel set against the reference."""

import numpy as np
import pytest
from support.backends import (
    BACKENDS,
    count,
    every_fast_backend,
    on_every_kernel_set,
    open_backend,
    relative_error,
    same_bits,
)

from ggtool.backends import ops
from ggtool.weights.architecture import DeltaNetShape


class Layer:
    def __init__(self, backend, shape, max_logged=6):
        rng = np.random.default_rng(0)
        self.backend = b = backend
        widths = (shape.n_channels, shape.n_values, shape.n_value_heads, shape.n_value_heads)
        self.inputs = [rng.standard_normal((64, width), np.float32) for width in widths]
        self.inputs[2][[2, 3, 5, 21]] = [[-100], [-12], [100], [17]]  # each part of softplus, from flat to straight
        self.buffers = [b.buffer((64, width)) for width in widths]
        self.batch = (count(b, 0), count(b, 0), b.buffer((2,), ops.SPAN), b.buffer((64,), np.int32))
        conv, a, dt_bias, norm = (
            rng.standard_normal(size).astype(np.float32)
            for size in ((shape.conv_size, shape.n_channels), shape.n_value_heads, shape.n_value_heads, shape.head_size)
        )
        constants = map(b.constant, (conv, -np.exp(a) / 8, dt_bias, norm))
        self.out = b.buffer((64, shape.n_values))
        self.program = b.compile(
            [
                ops.DeltaNet(
                    *self.batch, *self.buffers, *constants, 1e-6, b.recurrent_state(shape, 2, max_logged), self.out
                )
            ]
        )
        b.load()

    def feed(self, *spans):
        """Each span is (slot, first position, input rows, n_logged, n_commit)."""
        records, positions, rows = [], [], []
        for slot, position, inputs, n_logged, n_commit in spans:
            records.append((slot, len(rows), len(inputs), n_logged, n_commit))
            positions += range(position, position + len(inputs))
            rows += inputs
        for buffer, values in zip(self.batch, ([len(rows)], [len(spans)], records, positions), strict=True):
            self.backend.write(buffer, values)
        for buffer, values in zip(self.buffers, self.inputs, strict=True):
            self.backend.write(buffer, values[rows])
        self.program()
        return self.backend.read(self.out, len(rows))


@pytest.mark.parametrize("shape", [DeltaNetShape(2, 6, 128, 4), DeltaNetShape(1, 1, 20, 2), DeltaNetShape(3, 3, 20, 1)])
@every_fast_backend
def test_delta_net_matches_the_reference(name, shape):
    def run(backend):
        layer = Layer(backend, shape)
        return np.vstack([layer.feed((1, 0, range(9), 0, 5)), layer.feed((1, 7, range(20, 25), 2, 7))])

    assert relative_error(on_every_kernel_set(name, run), run(open_backend("reference"))) < 5e-6


@pytest.mark.parametrize("backend", BACKENDS)
def test_replay_gives_the_bits_of_a_straight_run(backend):
    layer = Layer(open_backend(backend), DeltaNetShape(2, 4, 20, 4))
    straight = layer.feed((0, 0, range(40), 0, 40))
    rng, position, n_logged = np.random.default_rng(0), 0, 0
    while position < 36:
        # Some true rows, then wrong ones. Commit any number of the true ones, logged or new.
        n_true, n_wrong = rng.integers(1, 4), rng.integers(0, 3)
        n_commit = rng.integers(max(0, n_logged + n_true + n_wrong - 6), n_logged + n_true + 1)
        rows = [*range(position, position + n_true), *range(50, 50 + n_wrong)]
        found = layer.feed((1, 0, range(60, 63), 0, 1), (0, position, rows, n_logged, n_commit))
        assert same_bits(found[3 : 3 + n_true], straight[position : position + n_true])
        position, n_logged = position + n_true, n_logged + n_true - n_commit


@pytest.mark.parametrize("n_commit", [0, 1, 2, 3, 9])
@every_fast_backend
def test_a_long_log_moves_up_whole(name, n_commit):
    """A GPU moves 8 tokens at a time, in place, and several of its groups share each key head."""
    layer = Layer(open_backend(name), DeltaNetShape(2, 6, 128, 4), max_logged=32)
    straight = layer.feed((0, 0, range(30), 0, 30))
    layer.feed((1, 0, range(24), 0, 4))
    layer.feed((1, 24, range(24, 27), 20, n_commit))
    assert same_bits(layer.feed((1, 27, range(27, 30), 23 - n_commit, 0)), straight[27:])
