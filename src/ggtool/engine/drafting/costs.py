"""What passes have cost lately."""

from bisect import bisect_left, bisect_right
from collections import deque

_N_SAMPLES = 4
_LIFETIME = 256  # rounds, after which a size is worth timing again
_FINE_SIZES = 8  # up to here each size is worth timing. Beyond, a line between two others is close enough


class CostCurve:
    """Seconds by size: rows of a verify pass, or tokens of a draft.

    Noise only ever adds time, so a size costs the least of its last few samples. One that is untimed,
    stale or timed only once gets a hopeful guess from its neighbours, which makes the planner try it.
    """

    def __init__(self, is_free_at_zero: bool) -> None:
        self._samples: dict[int, deque[float]] = {}
        self._timed_at: dict[int, int] = {}
        self._least = {0: 0.0} if is_free_at_zero else {}
        self._sizes = sorted(self._least)
        self._round = 0

    def _is_fresh(self, size: int) -> bool:
        return size in self._samples and self._round - self._timed_at[size] < _LIFETIME

    def add(self, size: int, seconds: float) -> None:
        self._round += 1
        if not self._is_fresh(size):
            self._samples[size] = deque(maxlen=_N_SAMPLES)
        self._samples[size].append(seconds)
        self._timed_at[size], self._least[size] = self._round, min(self._samples[size])
        self._sizes = sorted(self._least)

    def _guess(self, size: int) -> float:
        least = self._least
        below, above = self._sizes[: bisect_left(self._sizes, size)], self._sizes[bisect_right(self._sizes, size) :]
        if not below:
            return least[above[0]] * (size / above[0]) ** 0.5 if above else least[size]
        low = below[-1]
        if above:
            slope, hope = (least[above[0]] - least[low]) / (above[0] - low), 0.5 if size <= _FINE_SIZES else 1
        elif len(below) > 1:
            slope, hope = (least[low] - least[below[0]]) / (low - below[0]), 0.7
        elif low:
            slope, hope = least[low] / low, 0.1
        else:
            return least[size]
        return least[low] + hope * max(0, slope) * (size - low)

    def seconds(self, size: int) -> float:
        """Needs a sample of any size."""
        if size == 0 or (self._is_fresh(size) and len(self._samples[size]) > 1):
            return self._least[size]
        return min(self._guess(size), self._least.get(size, float("inf")))
