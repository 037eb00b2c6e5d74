"""What passes have cost lately."""

from bisect import bisect_left
from collections import deque

_N_SAMPLES = 4
_LIFETIME = 512  # rounds, after which a size is worth timing again
_FINE_SIZES = 8  # up to here each size is worth timing. Beyond, a line between two others is close enough


class CostCurve:
    """Seconds by size: rows of a verify pass, or tokens of a draft.

    Noise only ever adds time, so a size costs the least of its last few samples. A first sample may
    include recording a GPU program, so only two are trusted. Any other size gets a hopeful guess from
    its neighbours, which makes the planner try it.
    """

    def __init__(self) -> None:
        self._samples: dict[int, deque[float]] = {}
        self._timed_at: dict[int, int] = {}
        self._least: dict[int, float] = {}
        self._trusted: list[int] = []
        self._round = 0

    def _is_fresh(self, size: int) -> bool:
        return size in self._samples and self._round - self._timed_at[size] < _LIFETIME

    def add(self, size: int, seconds: float) -> None:
        self._round += 1
        if not self._is_fresh(size):
            self._samples[size] = deque(maxlen=_N_SAMPLES)
        self._samples[size].append(seconds)
        self._timed_at[size], self._least[size] = self._round, min(self._samples[size])
        self._trusted = sorted(size for size, own in self._samples.items() if len(own) > 1 and self._is_fresh(size))

    def _guess(self, size: int, known: list[int]) -> float:
        least, place = self._least, bisect_left(known, size)
        if place == 0:
            return least[known[0]] * size / known[0]
        low = known[place - 1]
        if place < len(known):
            slope = (least[known[place]] - least[low]) / (known[place] - low) * (0.5 if size <= _FINE_SIZES else 1)
        elif place > 1:
            slope = 0.7 * (least[low] - least[known[0]]) / (low - known[0])
        else:
            slope = 0.1 * least[low] / low
        return least[low] + max(0, slope) * (size - low)

    def seconds(self, size: int) -> float:
        """Needs a sample of any size."""
        if size in self._trusted:
            return self._least[size]
        guess = self._guess(size, self._trusted or [min(self._least, key=self._least.__getitem__)])
        return min(guess, self._least.get(size, guess))
