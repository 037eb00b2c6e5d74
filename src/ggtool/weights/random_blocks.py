"""Random weights of any runnable type, for checking and timing kernels."""

import numpy as np

from ggtool.formats.tensors import (
    FLOAT_TYPES,
    PTQ1_0,
    Q4_K,
    Q5_1,
    Q5_K,
    Q6_K,
    TQ1_0,
    TQ2_0,
    TRIT_TYPES,
    TensorType,
)
from ggtool.weights import codecs

# Where a block keeps its half floats, if not only in its first two bytes.
_HALF_OFFSETS = {Q6_K: [208], Q4_K: [0, 2], Q5_K: [0, 2], Q5_1: [0, 2], PTQ1_0: [26], TQ1_0: [52], TQ2_0: [64]}


def random_blocks(rng: np.random.Generator, kind: TensorType, n_rows: int, n_columns: int) -> bytes:
    """Every byte is a valid code in every type, so only the scales need care."""
    if kind in FLOAT_TYPES:
        return codecs.encode(rng.standard_normal((n_rows, n_columns), np.float32), kind)
    blocks = rng.integers(0, 256, (n_rows * n_columns // kind.block_weights, kind.block_bytes), np.uint8)
    for offset in _HALF_OFFSETS.get(kind, [0]):
        scales = rng.uniform(-1, 1, (len(blocks), 1)) * (1 if kind in TRIT_TYPES else 0.01)
        blocks[:, offset : offset + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks.tobytes()
