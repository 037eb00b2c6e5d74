"""Matrices, inputs and one-product programs."""

import numpy as np

from ggtool.backends import ops
from ggtool.formats.tensors import StoredTensor
from ggtool.weights.random_blocks import random_blocks
from support.backends import count


def stored(folder, name, kind, shape, data):
    (folder / name).write_bytes(data)
    return StoredTensor(name, shape, kind, folder / name, 0)


def random_matrix(folder, kind, n_rows, n_columns, seed=0):
    data = random_blocks(np.random.default_rng(seed), kind, n_rows, n_columns)
    return stored(folder, f"{kind.name}-{seed}", kind, (n_rows, n_columns), data)


def int8_exact(n_rows, n_columns):
    """Rows that int8 activations hold exactly, whatever their group size."""
    rng = np.random.default_rng(1)
    x = rng.integers(-127, 128, (n_rows, n_columns)).astype(np.float32)
    x[:, ::16] = 127
    return x * 2.0 ** rng.integers(-8, -4, (n_rows, 1)).astype(np.float32)


def product(backend, program, tensor, x, bias=None, norm=None, rotation=None):
    activations = backend.activations(tensor.type, len(x), x.shape[1])
    program.append(ops.Prepare(count(backend, len(x)), backend.constant(x), norm, 1e-6, rotation, activations))
    return ops.Product(activations, backend.matrix(tensor), None if bias is None else backend.constant(bias))


def run(backend, program, out):
    compiled = backend.compile(program)
    backend.load()
    compiled()
    return backend.read(out, out.shape[0])


def multiply(backend, tensor, x, **options):
    program, out = [], backend.buffer((len(x), tensor.n_rows))
    program.append(ops.MatMul(count(backend, len(x)), (product(backend, program, tensor, x, **options),), (out,)))
    return run(backend, program, out)
