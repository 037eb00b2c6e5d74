"""Turns a request's sampling settings into the inputs of `choose`, for any row of a draft."""

import itertools
import math
import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggtool.backends import ops
from ggtool.backends.sampling import Floats, adjust, cut, is_allowed
from ggtool.engine.settings import Sampling
from ggtool.models.chooser import Adjustment, Choice, Mask, Rule
from ggtool.models.image_rows import FIRST_IMAGE_ID
from ggtool.text.tokenizer import Tokenizer

_MAX_REPEAT = 512  # tokens. DRY tells no longer repeats apart
_MAX_PENALTY = 1e30


def _recent(tokens: Sequence[int], draft: Sequence[int], n_positions: int) -> list[int]:
    """Return the text tokens of the last positions, or with -1 of all."""
    start = 0 if n_positions < 0 else -n_positions
    return [token for token in [*tokens[start:], *draft][start:] if token < FIRST_IMAGE_ID]


def _dry_penalties(recent: list[int], s: Sampling, tokenizer: Tokenizer) -> dict[int, float]:
    """Return DRY's penalties. A token that would lengthen a repeat pays by its length, and a breaker ends a repeat."""
    breakers, text = [each.encode() for each in s.dry_sequence_breakers if each], np.array(recent, np.int32)
    followers = np.arange(1, len(text))  # of each earlier place that matches the last `length` tokens
    lengths = np.zeros(len(text), np.int32)
    length, tail, reach = 0, b"", max(map(len, breakers), default=0)
    pieces: list[bytes] = []
    while len(followers) and length < _MAX_REPEAT:
        pieces.append(piece := tokenizer.piece(recent[-1 - length]))
        tail = piece + tail[:reach]
        if ends := [at + len(each) for each in breakers if 0 <= (at := tail.find(each)) < len(piece)]:
            n_bytes = max(ends)
            while n_bytes > 0:  # the breaker's own tokens do not count
                n_bytes -= len(pieces.pop())
            lengths = np.minimum(lengths, len(pieces))
            break
        followers = followers[followers > length]
        followers = followers[text[followers - length - 1] == text[-1 - length]]
        lengths[followers] = length = length + 1
    longest: dict[int, int] = {}
    for place in np.flatnonzero(lengths >= max(1, s.dry_allowed_length)).tolist():
        longest[recent[place]] = max(longest.get(recent[place], 0), int(lengths[place]))
    most = math.log(_MAX_PENALTY)
    return {
        token: s.dry_multiplier * math.exp(min(most, (n - s.dry_allowed_length) * math.log(s.dry_base)))
        for token, n in longest.items()
        if not any(each in tokenizer.piece(token) for each in breakers)
    }


def adjusted(rule: Rule, tokens: NDArray[np.integer], scores: Floats) -> Floats:
    """Apply a rule's biases, penalties and mask to the scores of a few tokens."""
    if len(rule.adjustments):
        given = np.asarray(rule.adjustments, ops.ADJUSTMENT)
        _, places, rows = np.intersect1d(tokens, given["token"], assume_unique=True, return_indices=True)
        changes = given[rows]
        changes["token"] = places
        scores = adjust(scores, changes)
    return scores if rule.mask is None else np.where(is_allowed(rule.mask, tokens), scores, -np.inf)


def sampled_distribution(rule: Rule, choice: Choice, n_top: int) -> Choice:
    """Return the choice with the log-probabilities of its draw, worked out over the tokens that it lists."""
    assert choice.token is not None
    listed = {choice.token: choice.logprob} | dict(choice.top)
    scores = adjusted(rule, tokens := np.array(list(listed)), np.array(list(listed.values())))
    if rule.temperature <= 0:
        return replace(choice, logprob=0.0, top=[(choice.token, 0.0)])
    kept, gaps = cut(scores, rule.top_k, rule.top_p, rule.min_p)
    total = np.logaddexp.reduce(gaps / rule.temperature)
    top = zip(tokens[kept][:n_top].tolist(), (gaps / rule.temperature - total).tolist(), strict=False)
    logprob = float((scores[0] - scores.max()) / rule.temperature - total)
    return replace(choice, logprob=logprob, top=[entry for entry in top if math.exp(entry[1]) > 0])


class Sampler:
    """Makes the rules for one request's rows."""

    def __init__(self, sampling: Sampling, tokenizer: Tokenizer) -> None:
        self._sampling, self._tokenizer, end_ids = sampling, tokenizer, tokenizer.end_ids
        self.seed = secrets.randbits(32) if sampling.seed == -1 else sampling.seed % 2**64
        self._biases = {**sampling.logit_bias, **dict.fromkeys(end_ids if sampling.ignore_eos else (), -math.inf)}
        self._bias_places = dict(zip(self._biases, itertools.count()))
        self._bias_rows = rows = np.zeros(len(self._biases), ops.ADJUSTMENT)
        rows["token"], rows["bias"], rows["repeat"] = list(self._biases), list(self._biases.values()), 1
        has_penalty = sampling.presence_penalty or sampling.frequency_penalty or sampling.repeat_penalty != 1
        self._n_recent = sampling.repeat_last_n if has_penalty else 0
        self._n_dry = sampling.dry_penalty_last_n if sampling.dry_multiplier and sampling.dry_base >= 1 else 0
        self.has_penalties = bool(self._n_recent or self._n_dry)

    def _penalties(self, tokens: Sequence[int], draft: Sequence[int]) -> dict[int, Adjustment]:
        """Return the whole adjustment of each token that has a penalty."""
        s = self._sampling
        changes: dict[int, Adjustment] = {}
        if self._n_recent:
            for token, count in Counter(_recent(tokens, draft, self._n_recent)).items():
                penalty = s.presence_penalty + count * s.frequency_penalty
                changes[token] = Adjustment(token, self._biases.get(token, 0), s.repeat_penalty, penalty)
        if self._n_dry:
            for token, penalty in _dry_penalties(_recent(tokens, draft, self._n_dry), s, self._tokenizer).items():
                change = changes.get(token, Adjustment(token, self._biases.get(token, 0)))
                changes[token] = change._replace(penalty=change.penalty + penalty)
        return changes

    def _adjustments(self, tokens: Sequence[int], draft: Sequence[int]) -> NDArray[Any]:
        """Return a row's adjustments. Biases may cover the whole vocabulary, so no loop here runs over them."""
        if not self.has_penalties:
            return self._bias_rows
        changes = self._penalties(tokens, draft)
        if not self._biases:
            return np.array(list(changes.values()), ops.ADJUSTMENT)
        spare_places = itertools.count(len(self._biases))
        places = [self._bias_places[token] if token in self._biases else next(spare_places) for token in changes]
        rows = np.empty(next(spare_places), ops.ADJUSTMENT)
        rows[: len(self._biases)].view(np.uint8)[:] = self._bias_rows.view(np.uint8)  # or each field is a pass
        rows[places] = list(changes.values())
        return rows

    def rule(self, tokens: Sequence[int], draft: Sequence[int] = (), n_top: int = 0, mask: Mask | None = None) -> Rule:
        """Return the rule for the token after `tokens` and then `draft`.

        The noise depends only on the seed and the position. So a drafter that draws by the same rule
        tends to agree with the trunk, and the text is the same with any drafter or none. Penalties leave out a draft
        of stand-ins, which only a drafter's own rule can have.
        """
        s, position = self._sampling, len(tokens) + len(draft)
        adjustments = self._adjustments(tokens, () if draft and draft[-1] < 0 else draft)
        return Rule(s.temperature, s.top_k, s.top_p, s.min_p, self.seed, position, n_top, adjustments, mask)
