"""Running estimates of how many of a drafter's tokens are accepted."""

import math
from itertools import accumulate
from operator import mul

_START_TRIES, _START_HITS = 5, 3.3  # the prior for a draft's first token
_HOPE = 0.9  # the first token's rate always includes one imagined try with this chance
_OPTIMISM = 0.6  # standard errors, so that a few unlucky drafts do not end the drafting
_BORROWED_TRIES = 10  # the weight of the previous position's rate in a position's own
_DECAY = 0.99  # each round, used or not, so that a drafter that was given up is tried again
_PATIENCE = {1: 2, 2: 4, 3: 10, 4: 6, 5: 3}  # whole drafts in a row before the length grows; else 2


class Acceptance:
    """Estimates the acceptance rate at each position of a draft. A rarely tried one borrows from the one before."""

    def __init__(self, max_length: int) -> None:
        self._tries, self._hits = ([start] + [0.0] * (max_length - 1) for start in (_START_TRIES, _START_HITS))

    def odds(self) -> list[float]:
        """Return the chance that a draft is accepted up to each position. Call it once a round: it ages the counts."""
        self._tries, self._hits = ([_DECAY * count for count in counts] for counts in (self._tries, self._hits))
        n_tries = self._tries[0] + 1
        chances = [first := (self._hits[0] + _HOPE) / n_tries]
        for tries, hits in zip(self._tries[1:], self._hits[1:], strict=True):
            chances.append((hits + _BORROWED_TRIES * chances[-1]) / (tries + _BORROWED_TRIES))
        hopeful = min(1, first + _OPTIMISM * math.sqrt(first * (1 - first) / n_tries))
        return [hopeful, *list(accumulate(chances, mul))[1:]]

    def add(self, n_asked: int, n_accepted: int) -> None:
        for position in range(min(n_asked, n_accepted + 1)):
            self._tries[position] += 1
            self._hits[position] += position < n_accepted


class AdaptiveLength:
    """The draft length of `draft-mtp-adaptive`, which grows after whole drafts and shrinks after rejections."""

    def __init__(self, floor: int, ceiling: int) -> None:
        self.length = self._floor = min(floor, ceiling)
        self._ceiling = ceiling
        self._n_whole = self._n_missed = 0

    def add(self, n_asked: int, n_accepted: int) -> None:
        if n_accepted == n_asked:
            self._n_missed = 0
            self._n_whole += self.length < self._ceiling
            if self._n_whole >= _PATIENCE.get(self.length, 2):
                self.length, self._n_whole = self.length + 1, 0
        else:
            self._n_whole = 0
            self._n_missed += n_asked - n_accepted if self.length > self._floor else 0
            if self._n_missed >= max(20, 5 * self.length):
                self.length, self._n_missed = self.length - 1, 0
