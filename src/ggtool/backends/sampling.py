"""The steps of `ops.Choose` in NumPy. The reference is built from them, and the host applies them to short lists."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Scramble the bits with the finalizer of SplitMix64."""
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ x >> 31, np.uint64)


def uniform(seed: int, position: int, tokens: NDArray[np.integer]) -> Floats:
    key = _mix(np.array([seed], np.uint64) + np.uint64(0x9E3779B97F4A7C15))
    hashes = _mix(key ^ (tokens.astype(np.uint64) | np.uint64(position << 32)))
    return ((hashes >> 32) + 0.5) / 2**32


def draw(tokens: NDArray[np.integer], log_weights: Floats, seed: int, position: int) -> int:
    """Draw one of the tokens by Gumbel-max."""
    return int(tokens[np.argmax(log_weights - np.log(-np.log(uniform(seed, position, tokens))))])


def adjust(logits: Floats, changes: NDArray[Any]) -> Floats:
    biased = logits[changes["token"]] + changes["bias"]
    adjusted = logits.copy()
    adjusted[changes["token"]] = (
        np.where(biased > 0, biased / changes["repeat"], biased * changes["repeat"]) - changes["penalty"]
    )
    return adjusted


def is_allowed(mask: NDArray[np.uint32], tokens: NDArray[np.integer]) -> NDArray[np.bool_]:
    return np.asarray(mask[tokens // 32] >> tokens % 32 & 1, bool)


def cut(logits: Floats, top_k: int, top_p: float, min_p: float) -> tuple[NDArray[np.intp], Floats]:
    """Return the indices that the cuts keep, best first, and each one's gap to the best, which must be finite."""
    order = np.argsort(-logits, kind="stable")[: top_k if top_k > 0 else None]
    gaps = logits[order].astype(np.float64) - logits[order[0]]
    kept = np.exp(gaps) >= min_p
    if top_p < 1:
        mass = np.cumsum(np.exp(gaps))
        kept[np.searchsorted(mass, top_p * mass[-1]) + 1 :] = False
    return order[kept], gaps[kept]
