"""Makes drafts that continue the longest earlier match of the text's end."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import takewhile

import numpy as np

from ggtool.engine.build.assembly import Models
from ggtool.engine.drafting.base import Draft, Drafter
from ggtool.engine.settings import EngineSettings
from ggtool.engine.slot import Slot
from ggtool.models.image_rows import FIRST_IMAGE_ID

_MIN_MATCH = 8  # for copying at a fixed length. A measured one can afford to try from 2
_LONGEST_MATCH = 64  # longer ones are not told apart
_MAX_CANDIDATES = 4096
_DECAY = 0.98
_PRIOR_WEIGHT = 4
# An index entry is the low bits of two tokens, and a position. Tokens that share those bits only cost a wrong draft.
_KEY_BITS, _POSITION_BITS = 18, 26
_KEY_MASK = (1 << _KEY_BITS) - 1
# Two grades to each doubling of a match's length.
_GRADES = [(n_matched**2).bit_length() for n_matched in range(_LONGEST_MATCH + 1)]


class _History:
    """A job's tokens, with an index of where each run of `n_key_tokens` ends.

    The prompt's index is sorted arrays, which are quick to make, and the reply's is a dictionary.
    """

    def __init__(self, prompt: list[int], n_positions: int, n_key_tokens: int) -> None:
        self.array, self.length = np.empty(n_positions, np.int64), len(prompt)
        self.array[: self.length] = prompt
        self._n_key_tokens, self._multiplier = n_key_tokens, (n_key_tokens - 1) << _KEY_BITS
        low_bits = self.array[: self.length] & _KEY_MASK
        keys = low_bits[:-1] + self._multiplier * np.roll(low_bits, 1)[:-1]
        # With its follower's position in the low bits, a key needs no stable sort.
        self._sorted = np.sort((keys << _POSITION_BITS | np.arange(1, self.length))[n_key_tokens - 1 :])
        self._added: defaultdict[int, list[int]] = defaultdict(list)

    def _last_key(self) -> int:
        last, before = self.array.item(self.length - 1), self.array.item(max(0, self.length - 2))
        return (last & _KEY_MASK) + self._multiplier * (before & _KEY_MASK)

    def append(self, token: int) -> None:
        if self.length >= self._n_key_tokens:
            self._added[self._last_key()].append(self.length)
        self.array[self.length] = token
        self.length += 1

    def find_longest_match(self) -> tuple[int, int]:
        """Return the position after the longest earlier match of the end, the latest of those, and its length."""
        key = self._last_key()
        start, stop = self._sorted.searchsorted((key << _POSITION_BITS, key + 1 << _POSITION_BITS)).tolist()
        added = self._added.get(key, [])[-_MAX_CANDIDATES:]
        if start == stop and not added:
            return 0, 0
        sources = self._sorted[max(start, stop - _MAX_CANDIDATES) : stop] & (1 << _POSITION_BITS) - 1
        sources, text = np.concatenate([sources, added]) if added else sources, self.array[: self.length]
        source, n_matched = 0, self._n_key_tokens - 1
        while len(sources) and n_matched < _LONGEST_MATCH:
            source, n_matched = sources.item(-1), n_matched + 1
            sources = sources[sources.searchsorted(n_matched + 1) :]
            sources = sources[text[sources - (n_matched + 1)] == text[-n_matched - 1]] if len(sources) else sources
        return source, n_matched


class _Copier:
    """Follows one job's n-gram match: the last `n_matched` tokens are also those before `source`."""

    def __init__(self, tokens: list[int], n_positions: int, min_match: int) -> None:
        self._tokens, self._history = tokens, _History(tokens, n_positions, min(2, min_match))
        # Every guess is scored against the text that follows, so copying needs no trial drafts.
        self._tries, self._hits = ([0.0] * (_GRADES[-1] + 1) for _ in range(2))
        self.source, self.n_matched = self._history.find_longest_match()

    def follow(self) -> None:
        for token in self._tokens[self._history.length :]:
            self._history.append(token)
            is_hit = self.n_matched > 0 and self._tokens[self.source] == token
            grade = _GRADES[min(self.n_matched, _LONGEST_MATCH)]
            self._tries[grade] = _DECAY * self._tries[grade] + 1
            self._hits[grade] = _DECAY * self._hits[grade] + is_hit
            if is_hit:
                self.source, self.n_matched = self.source + 1, self.n_matched + 1
            else:
                self.source, self.n_matched = self._history.find_longest_match()

    def odds(self, length: int) -> list[float]:
        """Return the chance that the match goes on up to each of the next tokens."""
        odds, product = [], 1.0
        for n_matched in range(self.n_matched, self.n_matched + length):
            grade, prior = _GRADES[n_matched if n_matched < _LONGEST_MATCH else -1], n_matched / (n_matched + 3)
            product *= (self._hits[grade] + _PRIOR_WEIGHT * prior) / (self._tries[grade] + _PRIOR_WEIGHT)
            odds.append(product)
        return odds

    def copy(self, length: int) -> list[int]:
        """Return the tokens after the match. A source near the end repeats, and an image ends the copy."""
        period = self._tokens[self.source : self.source + length]
        return list(takewhile(FIRST_IMAGE_ID.__gt__, (period * length)[:length]))


class CopyingDrafter(Drafter):
    def __init__(self, name: str, max_length: int, models: Models, settings: EngineSettings) -> None:
        super().__init__(name, max_length)
        self._min_match = settings.min_copy_match or (2 if settings.spec_type == "auto" else _MIN_MATCH)
        self._n_positions = models.trunk.recorder.capacity.n_positions
        self._copiers: dict[Slot, _Copier] = {}

    def begin(self, slot: Slot) -> None:
        self._copiers[slot] = _Copier(slot.running.tokens, self._n_positions, self._min_match)

    def offer(self, slot: Slot) -> list[float]:
        copier = self._copiers[slot]
        copier.follow()
        return copier.odds(self.max_length) if copier.n_matched >= self._min_match else []

    def draft(self, lengths: Mapping[Slot, int]) -> dict[Slot, Draft]:
        return {slot: Draft(self._copiers[slot].copy(length)) for slot, length in lengths.items()}
