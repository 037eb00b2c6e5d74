"""The orthonormal Sylvester Hadamard transform, and DeltaNet's two orders of value heads."""

import numpy as np
from numpy.typing import NDArray


def hadamard(x: NDArray[np.floating], block_size: int) -> NDArray[np.floating]:
    """Transform each run of `block_size` values along the last axis, by butterflies of stride 1, 2, 4..."""
    y = x
    for level in range(block_size.bit_length() - 1):
        pairs = y.reshape(-1, 2, 1 << level)
        y = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], axis=1)
    return y.reshape(x.shape) * x.dtype.type(block_size**-0.5)


def swap_head_axes(n_outer: int, n_inner: int, head_size: int) -> NDArray[np.int32]:
    """Indices that read heads laid out as [outer, inner] in the order [inner, outer].

    GGUF holds value heads as [repeat, key head], and Hugging Face as [key head, repeat].
    """
    indices = np.arange(n_outer * n_inner * head_size, dtype=np.int32)
    return indices.reshape(n_outer, n_inner, head_size).transpose(1, 0, 2).ravel()
