"""Look-ups, activations and matrix products: each kernel set against the reference."""

import numpy as np
import pytest
from support.backends import count, every_fast_backend, on_every_kernel_set, open_backend, relative_error, same_bits
from support.products import int8_exact, multiply, product, random_matrix, run, stored

from ggtool.backends import ops
from ggtool.formats.tensors import F32, FLOAT_TYPES, PQ2_0, Q8_0, RUNNABLE_TYPES
from ggtool.weights import codecs
from ggtool.weights.random_blocks import random_blocks

every_type = pytest.mark.parametrize("kind", RUNNABLE_TYPES, ids=lambda kind: kind.name)
# Float32 sums of about a thousand terms.
FLOAT_ERROR = 2e-6


@every_type
@every_fast_backend
def test_products_match_the_reference_at_every_width(name, kind, tmp_path):
    # More than one slice of columns, sheaves that lack a panel, and a last panel that is not full.
    # The widest batch is unpacked first, on the instruction sets that do so.
    tensor = random_matrix(tmp_path, kind, 16 * 9 + 5 if name == "cpu" else 21, 1283 if kind in FLOAT_TYPES else 1280)
    x = int8_exact(25 if name == "cpu" else 67, tensor.n_columns)

    def at_every_width(backend):
        whole = multiply(backend, tensor, x)
        for n_rows in range(1, 14) if name == "cpu" else (1, 3, 9, 17, 33):
            assert same_bits(multiply(backend, tensor, x[:n_rows]), whole[:n_rows]), n_rows
        return whole

    assert (
        relative_error(on_every_kernel_set(name, at_every_width), multiply(open_backend("reference"), tensor, x))
        < FLOAT_ERROR
    )


@every_fast_backend
@pytest.mark.parametrize(("n_rows", "n_outputs", "n_columns"), [(301, 37, 256), (65, 270, 128), (3, 17, 17 * 512)])
def test_shapes_of_several_tiles_equal_their_rows_alone(name, n_rows, n_outputs, n_columns, tmp_path):
    tensor, x = random_matrix(tmp_path, PQ2_0, n_outputs, n_columns), int8_exact(n_rows, n_columns)
    whole = on_every_kernel_set(name, lambda backend: multiply(backend, tensor, x))
    assert relative_error(whole, multiply(open_backend("reference"), tensor, x)) < FLOAT_ERROR
    for row in (0, n_rows // 2, n_rows - 1):
        assert same_bits(multiply(open_backend(name, 1), tensor, x[row, None])[0], whole[row])


@pytest.mark.parametrize(
    "kind", [kind for kind in RUNNABLE_TYPES if kind not in FLOAT_TYPES], ids=lambda kind: kind.name
)
@pytest.mark.parametrize("byte", [0xFF, 0x80, 0x7F])
@every_fast_backend
def test_the_largest_codes_do_not_overflow(name, kind, byte, tmp_path):
    blocks = (
        np.frombuffer(random_blocks(np.random.default_rng(0), kind, 16, 256), np.uint8)
        .reshape(-1, kind.block_bytes)
        .copy()
    )
    scale_last = kind.name in ("PTQ1_0", "TQ1_0", "TQ2_0", "Q6_K")
    blocks[:, slice(0, -2) if scale_last else slice(4 if kind.name in ("Q5_1", "Q4_K", "Q5_K") else 2, None)] = byte
    tensor = stored(tmp_path, "extreme", kind, (16, 256), blocks.tobytes())
    for x in (np.full((1, 256), 127, np.float32), np.full((9, 256), -127, np.float32)):
        found = on_every_kernel_set(name, lambda backend, x=x: multiply(backend, tensor, x))
        np.testing.assert_allclose(found, multiply(open_backend("reference"), tensor, x), rtol=1e-4, atol=1e-3)


@every_type
@every_fast_backend
def test_embedding_rows_are_the_decoded_weights(name, kind, tmp_path):
    tensor = random_matrix(tmp_path, kind, 21, 512)
    tokens = np.array([20, 0, 16, 15, 3], np.int32)

    def embed(backend):
        out = backend.buffer((5, 512))
        return run(
            backend, [ops.Embed(count(backend, 5), backend.constant(tokens), backend.matrix(tensor), None, out)], out
        )

    np.testing.assert_array_equal(on_every_kernel_set(name, embed), codecs.read_floats(tensor)[tokens])


@pytest.mark.parametrize(("n_columns", "block_size"), [(40, 8), (48, 16), (6, 2), (512, 256), (96, 1)])
@every_fast_backend
def test_norm_order_signs_and_hadamard(name, n_columns, block_size, tmp_path):
    rng = np.random.default_rng(2)
    identity = stored(tmp_path, "identity", F32, (n_columns, n_columns), np.eye(n_columns, dtype=np.float32).tobytes())
    x, weight = rng.standard_normal((3, n_columns), np.float32), rng.standard_normal(n_columns, np.float32)
    signs, order = rng.choice([-1, 1], n_columns).astype(np.float32), rng.permutation(n_columns).astype(np.int32)

    def prepare(backend):
        rotation = ops.Rotation(block_size, backend.constant(signs), backend.constant(order))
        return multiply(backend, identity, x, norm=backend.constant(weight), rotation=rotation)

    assert relative_error(on_every_kernel_set(name, prepare), prepare(open_backend("reference"))) < FLOAT_ERROR


@pytest.mark.parametrize(("block_size", "is_reordered"), [(1024, False), (2048, True), (64, True), (0, False)])
@every_fast_backend
def test_a_row_that_threads_share_is_prepared_like_a_whole_one(name, block_size, is_reordered, tmp_path):
    rng, n_columns = np.random.default_rng(4), 6 * max(1024, block_size)
    tensor = random_matrix(tmp_path, F32, 16, n_columns)
    x, weight = rng.standard_normal((1, n_columns), np.float32), rng.standard_normal(n_columns, np.float32)
    signs, order = rng.choice([-1, 1], n_columns).astype(np.float32), rng.permutation(n_columns).astype(np.int32)

    def prepare(backend):
        rotation = ops.Rotation(block_size, backend.constant(signs), backend.constant(order) if is_reordered else None)
        return multiply(backend, tensor, x, norm=backend.constant(weight), rotation=rotation if block_size else None)

    assert relative_error(on_every_kernel_set(name, prepare), prepare(open_backend("reference"))) < FLOAT_ERROR


@pytest.mark.parametrize("block_size", [2, 1024, 2048])
@pytest.mark.parametrize("kind", [PQ2_0, Q8_0], ids=lambda kind: kind.name)
@every_fast_backend
def test_rotated_activations_reach_a_quantized_matrix(name, kind, block_size, tmp_path):
    rng, tensor = np.random.default_rng(5), random_matrix(tmp_path, kind, 16, 2048)
    x, signs = rng.standard_normal((11, 2048), np.float32), rng.choice([-1, 1], 2048).astype(np.float32)

    def compute(backend):
        return multiply(backend, tensor, x, rotation=ops.Rotation(block_size, backend.constant(signs)))

    assert relative_error(compute(open_backend(name)), compute(open_backend("reference"))) < 0.015  # int8's rounding


@every_fast_backend
def test_activations_round_to_the_nearest_step(name, tmp_path):
    identity = stored(tmp_path, "identity", PQ2_0, (256, 256), codecs.encode(np.eye(256), PQ2_0))
    x = np.random.default_rng(3).standard_normal((4, 256), np.float32)
    x[0, :128], x[1, :128] = 0, 1e-42
    half_steps = np.abs(x).reshape(4, 2, 128).max(axis=2).repeat(128, axis=1) / 254
    found = on_every_kernel_set(name, lambda backend: multiply(backend, identity, x))
    assert (np.abs(found - x) <= half_steps * 1.0001 + 1e-30).all()


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@every_fast_backend
def test_quantizing_activations_does_not_hide_a_nan(name, poison, tmp_path):
    x = int8_exact(2, 256)
    x[1, 77] = poison
    tensor = random_matrix(tmp_path, Q8_0, 16, 256)
    finite = on_every_kernel_set(name, lambda backend: np.isfinite(multiply(backend, tensor, x)))
    assert finite[0].all() and not finite[1].any()


@pytest.mark.parametrize("n_rows", [1, 5, 70])
@every_fast_backend
def test_merged_products_bias_residual_and_swiglu(name, n_rows, tmp_path):
    gate, up = random_matrix(tmp_path, PQ2_0, 45, 256), random_matrix(tmp_path, Q8_0, 45, 256)
    x, bias = int8_exact(n_rows, 256), np.linspace(-90, 90, 45, dtype=np.float32)

    def compute(backend):
        program, rows = [], count(backend, n_rows)
        products = (product(backend, program, gate, x, bias), product(backend, program, up, x))
        twins = [
            ops.Product(products[0].x, backend.matrix(random_matrix(tmp_path, PQ2_0, 45, 256, seed))) for seed in (1, 2)
        ]
        outs = tuple(backend.constant(np.full((n_rows, 45), 2, np.float32)) for _ in range(6))
        program.append(ops.MatMul(rows, (*products, *twins), outs[:4], accumulate=True))
        program += [ops.SwiGlu(rows, *products, outs[4]), ops.SwiGlu(rows, *twins, outs[5])]
        run(backend, program, outs[0])
        return np.stack([backend.read(out, n_rows) for out in outs])

    for found, expected in zip(on_every_kernel_set(name, compute), compute(open_backend("reference")), strict=True):
        assert relative_error(found, expected) < FLOAT_ERROR
