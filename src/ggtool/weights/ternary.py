"""The five ternary block types, to and from codes and scales; and Q1_0, which is read as trits without zeros.

A code is the trit plus one, so weight = (code - 1) * scale. The two-bit types can also hold
code 3. Each type is described by the byte and the digit in which it keeps each element.
"""

from dataclasses import dataclass
from functools import cache

import numba
import numpy as np
from numpy.typing import NDArray

from ggtool.formats.tensors import PQ2_0, PTQ1_0, Q1_0, Q2_0, TQ1_0, TQ2_0, TensorType

Bytes = NDArray[np.uint8]


class NotRepresentableError(Exception):
    """The target type cannot hold these trits exactly."""


@dataclass(frozen=True)
class Trits:
    codes: Bytes  # [blocks, weights per block]
    scales: NDArray[np.float16]  # [blocks]

    def values(self) -> NDArray[np.float32]:
        return _scale_codes(self.codes, self.scales.astype(np.float32))


@dataclass(frozen=True)
class _Layout:
    """Codes lie in runs of (bytes, digits). Within a run, consecutive elements lie in consecutive bytes.

    In base 3, digit 0 is the most significant, and a byte holds ceil(256 v / 243) for the five-digit
    number v. With one or two bits, digit 0 is the lowest.
    """

    base3: bool
    scale_first: bool
    runs: tuple[tuple[int, int], ...]


_LAYOUTS = {
    PTQ1_0: _Layout(base3=True, scale_first=False, runs=((16, 5), (8, 5), (2, 4))),
    TQ1_0: _Layout(base3=True, scale_first=False, runs=((32, 5), (16, 5), (4, 4))),
    TQ2_0: _Layout(base3=False, scale_first=False, runs=((32, 4),) * 2),
    PQ2_0: _Layout(base3=False, scale_first=True, runs=((1, 4),) * 32),
    Q2_0: _Layout(base3=False, scale_first=True, runs=((1, 4),) * 16),
    Q1_0: _Layout(base3=False, scale_first=True, runs=((1, 8),) * 16),
}


@cache
def _places(kind: TensorType) -> tuple[Bytes, Bytes]:
    """For each element of a block, its byte and its digit."""
    layout = _LAYOUTS[kind]
    places, start = [], 2 if layout.scale_first else 0
    for n_bytes, n_digits in layout.runs:
        places += [(start + byte, digit) for digit in range(n_digits) for byte in range(n_bytes)]
        start += n_bytes
    byte_of, digit_of = np.array(places, np.uint8).T.copy()
    return byte_of, digit_of


def _scale_bytes(kind: TensorType) -> slice:
    return slice(0, 2) if _LAYOUTS[kind].scale_first else slice(-2, None)


@numba.njit(nogil=True, cache=True)
def _read_codes(blocks: Bytes, byte_of: Bytes, digit_of: Bytes, code_table: Bytes) -> Bytes:
    codes = np.empty((len(blocks), len(byte_of)), np.uint8)
    for block in range(len(blocks)):
        for element in range(len(byte_of)):
            codes[block, element] = code_table[digit_of[element], blocks[block, byte_of[element]]]
    return codes


@numba.njit(nogil=True, cache=True)
def _write_codes(codes: Bytes, byte_of: Bytes, place_values: Bytes, byte_table: Bytes, blocks: Bytes) -> None:
    for block in range(len(codes)):
        for element in range(len(byte_of)):
            blocks[block, byte_of[element]] += codes[block, element] * place_values[element]
        for byte in range(blocks.shape[1]):
            blocks[block, byte] = byte_table[blocks[block, byte]]


@numba.njit(nogil=True, cache=True)
def _scale_codes(codes: Bytes, scales: NDArray[np.float32]) -> NDArray[np.float32]:
    values = np.empty(codes.shape, np.float32)
    for block in range(len(codes)):
        for element in range(codes.shape[1]):
            # Adding zero turns -0.0 into +0.0, as in the published F16 files.
            values[block, element] = (np.float32(codes[block, element]) - 1) * scales[block] + np.float32(0)
    return values


@numba.njit(nogil=True, cache=True)
def _round_blocks(blocks: NDArray[np.float32]) -> tuple[Bytes, NDArray[np.float32]]:
    codes = np.empty(blocks.shape, np.uint8)
    peaks = np.empty(len(blocks), np.float32)
    for block in range(len(blocks)):
        peak = np.float32(0)
        for value in blocks[block]:
            peak = max(peak, abs(value))
        peaks[block] = peak
        inverse = np.float32(1) / peak if peak else np.float32(0)
        for element in range(blocks.shape[1]):
            ratio = blocks[block, element] * inverse
            codes[block, element] = 1 + int(ratio >= 0.5) - int(ratio <= -0.5)
    return codes, peaks


def unpack(data: bytes, kind: TensorType) -> Trits:
    blocks = np.frombuffer(data, np.uint8).reshape(-1, kind.block_bytes)
    byte, digit = np.arange(256), np.arange(8)[:, None]
    if _LAYOUTS[kind].base3:
        code_table = (byte * 3**digit % 256 * 3) >> 8
    else:
        code_table = (byte >> digit & 1) * 2 if kind == Q1_0 else byte >> 2 * digit & 3
    codes = _read_codes(blocks, *_places(kind), code_table.astype(np.uint8))
    return Trits(codes, blocks[:, _scale_bytes(kind)].copy().view(np.float16).ravel())


def pack(trits: Trits, kind: TensorType) -> bytes:
    """Raises NotRepresentableError rather than change a value."""
    trits = _regroup(trits, kind.block_weights)
    byte_of, digit_of = _places(kind)
    if _LAYOUTS[kind].base3:
        if trits.codes.max() > 2:
            raise NotRepresentableError("it uses the code for twice the scale, which base 3 cannot hold")
        place_values, byte_table = 3 ** (4 - digit_of), (np.arange(256) * 256 + 242) // 243
    else:
        place_values, byte_table = 4**digit_of, np.arange(256)
    blocks = np.zeros((len(trits.codes), kind.block_bytes), np.uint8)
    _write_codes(trits.codes, byte_of, place_values.astype(np.uint8), byte_table.astype(np.uint8), blocks)
    blocks[:, _scale_bytes(kind)] = trits.scales.view(np.uint8).reshape(-1, 2)
    return blocks.tobytes()


def round_to_trits(values: NDArray[np.float32], block_weights: int) -> Trits:
    """The formats' own rule: scale by the largest magnitude. Exact on weights that are ternary already."""
    codes, peaks = _round_blocks(values.reshape(-1, block_weights))
    return Trits(codes, peaks.astype(np.float16))


def _regroup(trits: Trits, block_weights: int) -> Trits:
    old_weights = trits.codes.shape[1]
    codes = trits.codes.reshape(-1, block_weights)
    if block_weights <= old_weights:
        return Trits(codes, np.repeat(trits.scales, old_weights // block_weights))
    # Blocks merge only under one scale, but a block whose weights are all zero can take any.
    scales = trits.scales.reshape(len(codes), -1)
    is_zero = (trits.codes == 1).all(axis=1).reshape(scales.shape) | (scales == 0)
    merged = scales[np.arange(len(scales)), is_zero.argmin(axis=1)]
    differs = scales != merged[:, None]
    if (differs & ~is_zero).any():
        raise NotRepresentableError(
            f"it has a scale for every {old_weights} weights, and they differ within a block of {block_weights}"
        )
    return Trits(np.where(np.repeat(differs, old_weights, axis=1), np.uint8(1), codes), merged)
