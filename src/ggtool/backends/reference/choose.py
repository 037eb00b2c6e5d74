"""Token choice."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggtool.backends import ops
from ggtool.backends.reference.linear import Floats, live


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The finalizer of SplitMix64."""
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ x >> 31, np.uint64)


def gumbel(seed: int, position: int, tokens: NDArray[np.integer]) -> Floats:
    key = _mix(np.array([seed], np.uint64) + np.uint64(0x9E3779B97F4A7C15))
    hashes = _mix(key ^ (tokens.astype(np.uint64) | np.uint64(position << 32)))
    return -np.log(-np.log(((hashes >> 32) + 0.5) / 2**32))


def _adjust(logits: Floats, changes: NDArray[Any]) -> Floats:
    biased = logits[changes["token"]] + changes["bias"]
    adjusted = logits.copy()
    adjusted[changes["token"]] = (
        np.where(biased > 0, biased / changes["repeat"], biased * changes["repeat"]) - changes["penalty"]
    )
    return adjusted


def _draw(logits: Floats, settings: Any) -> int:
    tokens = np.argsort(-logits, kind="stable")
    if not np.isfinite(logits[tokens[0]]):
        return -1
    if settings["temperature"] <= 0:
        return int(tokens[0])
    if settings["top_k"] > 0:
        tokens = tokens[: settings["top_k"]]
    gaps = logits[tokens].astype(np.float64) - logits[tokens[0]]
    kept = np.exp(gaps) >= settings["min_p"]
    if settings["top_p"] < 1:
        mass = np.cumsum(np.exp(gaps))
        kept[np.searchsorted(mass, settings["top_p"] * mass[-1]) + 1 :] = False
    scores = gaps / settings["temperature"] + gumbel(int(settings["seed"]), int(settings["position"]), tokens)
    return int(tokens[kept][scores[kept].argmax()])


def choose(op: ops.Choose) -> None:
    for row in range(live(op.n_rows).stop):
        logits, settings = op.logits.handle[row], op.settings.handle[row]
        log_sum_exp = np.logaddexp.reduce(logits.astype(np.float64))
        first = settings["first_adjustment"]
        adjusted = _adjust(logits, op.adjustments.handle[first : first + settings["n_adjustments"]])
        token = _draw(adjusted, settings) if np.isfinite(log_sum_exp) else -1
        op.choices.handle[row] = (token, logits[token], log_sum_exp)
        best = np.argsort(-logits, kind="stable")[: settings["n_top"]]
        op.top.handle[row, : len(best)] = list(zip(best, logits[best], strict=True))
