"""Estimates what a pass costs, from what passes have cost lately."""

import math
from bisect import bisect_left
from dataclasses import dataclass

_FINE_SIZES = 8  # up to here each size is worth timing. Larger ones are interpolated
_LARGEST_SURPRISE = 0.2  # as a logarithm, so that one stalled pass changes little
_MOST_SAMPLES = 12  # the greatest weight of an estimate, so that new samples can still move it
_HALF_LIFE = 100  # the rounds in which an unused size's estimate loses half its weight
_DOUBT = 0.07  # how much less than its estimate a size might cost, after one sample


@dataclass(frozen=True)
class _Estimate:
    cost: float  # a running geometric mean
    timed_at: int
    n_samples: float


class CostCurve:
    """Estimates seconds by size, which is the rows of a verify pass or the tokens of a draft.

    A size's first sample may include cold caches, so it is only a bound. A size with few or
    old samples, or none, gets a hopeful figure, which makes the planner try it if it might win.
    """

    def __init__(self) -> None:
        self._bounds: dict[int, float] = {}
        self._estimates: dict[int, _Estimate] = {}
        self._known: list[int] = []
        self._answers: dict[int, float] = {}  # since the last sample. The planner asks for each size many times
        self._round = 0

    def _trust(self, estimate: _Estimate) -> float:
        return estimate.n_samples * math.exp2((estimate.timed_at - self._round) / _HALF_LIFE)

    def add(self, size: int, seconds: float) -> None:
        self._round += 1
        self._answers.clear()
        cost = max(seconds, 1e-9)
        if size not in self._bounds:
            self._bounds[size] = cost
        elif estimate := self._estimates.get(size):
            n_samples = min(_MOST_SAMPLES, self._trust(estimate) + 1)
            surprise = min(_LARGEST_SURPRISE, math.log(cost / estimate.cost))
            self._estimates[size] = _Estimate(estimate.cost * math.exp(surprise / n_samples), self._round, n_samples)
        else:
            self._estimates[size] = _Estimate(min(cost, self._bounds[size]), self._round, 1)
            self._known = sorted(self._estimates)

    def _hope(self, size: int) -> float:
        if size not in self._answers:
            estimate = self._estimates[size]
            self._answers[size] = estimate.cost / (1 + _DOUBT / math.sqrt(self._trust(estimate) + 0.01))
        return self._answers[size]

    def _guess(self, size: int) -> float:
        if not self._known:
            other = min(self._bounds, key=self._bounds.__getitem__)
            return self._bounds[other] * (size / other if size < other else 1 + 0.1 * (size / other - 1))
        known, place = self._known, bisect_left(self._known, size)
        if place == 0:
            return self._hope(known[0]) * size / known[0]
        low, cost = known[place - 1], self._hope(known[place - 1])
        if place < len(known):
            slope = (self._hope(known[place]) - cost) / (known[place] - low) * (0.5 if size <= _FINE_SIZES else 1)
        elif place > 1:
            slope = 0.7 * (cost - self._hope(known[0])) / (low - known[0])
        else:
            slope = 0.1 * cost / low
        return cost + max(0, slope) * (size - low)

    def seconds(self, size: int) -> float:
        """Return the likely cost of a size. The curve must have a sample of some size."""
        if size in self._answers:
            return self._answers[size]
        if size in self._estimates:
            return self._hope(size)
        return self._answers.setdefault(size, min(self._guess(size), self._bounds.get(size, math.inf)))
