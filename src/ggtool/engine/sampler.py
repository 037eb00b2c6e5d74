"""Turns a request's sampling settings into the inputs of `choose`, for any row of a draft."""

import math
import secrets
from collections import Counter
from collections.abc import Collection, Sequence

from ggtool.engine.settings import Sampling
from ggtool.models.chooser import Adjustment, Mask, Rule


class Sampler:
    def __init__(self, sampling: Sampling, end_ids: Collection[int]) -> None:
        self._sampling = sampling
        self.seed = secrets.randbits(32) if sampling.seed == -1 else sampling.seed % 2**64
        self._biases = {**sampling.logit_bias, **dict.fromkeys(end_ids if sampling.ignore_eos else (), -math.inf)}
        has_penalty = sampling.presence_penalty or sampling.frequency_penalty or sampling.repeat_penalty != 1
        self._n_recent = sampling.repeat_last_n if has_penalty else 0

    @property
    def has_penalties(self) -> bool:
        return self._n_recent != 0

    def _adjustments(self, tokens: Sequence[int], draft: Sequence[int]) -> list[Adjustment]:
        changes = {token: Adjustment(token, bias) for token, bias in self._biases.items()}
        if self._n_recent:
            s, start = self._sampling, 0 if self._n_recent < 0 else -self._n_recent
            for token, count in Counter([*tokens[start:], *draft][start:]).items():
                penalty = s.presence_penalty + count * s.frequency_penalty
                changes[token] = Adjustment(token, self._biases.get(token, 0), s.repeat_penalty, penalty)
        return list(changes.values())

    def rule(self, tokens: Sequence[int], draft: Sequence[int] = (), n_top: int = 0, mask: Mask | None = None) -> Rule:
        """For the token after `tokens` and then `draft`.

        The noise depends only on the seed and the position. So a drafter that draws by the same rule
        tends to agree with the trunk, and the text is the same with any drafter or none.
        """
        s, position = self._sampling, len(tokens) + len(draft)
        return Rule(
            s.temperature, s.top_k, s.top_p, s.min_p, self.seed, position, n_top, self._adjustments(tokens, draft), mask
        )
