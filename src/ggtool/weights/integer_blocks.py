"""Encoders for Q8_0 and Q4_0: 32 weights under one F16 scale, which comes first. Rounding is ggml's."""

import numba
import numpy as np
from numpy.typing import NDArray

Encoded = tuple[NDArray[np.float32], NDArray[np.uint8]]  # the scales, and each block's code bytes


@numba.njit(parallel=True, cache=True)
def encode_q8_0(blocks: NDArray[np.float32]) -> Encoded:
    """weight = scale * int8 code."""
    scales = np.empty(len(blocks), np.float32)
    codes = np.empty((len(blocks), 32), np.int8)
    for block in numba.prange(len(blocks)):
        peak = np.float32(0)
        for value in blocks[block]:
            peak = max(peak, abs(value))
        scale = scales[block] = peak / np.float32(127)
        inverse = np.float32(1) / scale if scale > 1e-30 else np.float32(0)
        for element in range(32):
            ratio = np.float64(blocks[block, element] * inverse)
            codes[block, element] = int(ratio + np.copysign(0.5, ratio))
    return scales, codes.view(np.uint8)


@numba.njit(parallel=True, cache=True)
def encode_q4_0(blocks: NDArray[np.float32]) -> Encoded:
    """weight = scale * (code - 8). Byte j holds element j in its low half and element j + 16 in its high half."""
    scales = np.empty(len(blocks), np.float32)
    codes = np.zeros((len(blocks), 16), np.uint8)
    for block in numba.prange(len(blocks)):
        extreme = np.float32(0)
        for value in blocks[block]:
            if abs(value) > abs(extreme):
                extreme = value
        scale = scales[block] = extreme / np.float32(-8)
        inverse = np.float32(1) / scale if abs(scale) > 1e-30 else np.float32(0)
        for element in range(32):
            code = min(15, int(blocks[block, element] * inverse + np.float32(8.5)))
            codes[block, element % 16] |= code << (element // 16 * 4)
    return scales, codes
