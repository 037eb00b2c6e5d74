"""Picks draft tokens from a drafter's logits, in each mode of `--spec-draft-sampling`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ggtool.backends import sampling
from ggtool.engine.drafting.base import Draft
from ggtool.engine.job import Job
from ggtool.engine.sampler import adjusted
from ggtool.engine.settings import DraftSampling
from ggtool.models.chooser import MAX_PROPOSED, Choice, Proposal, Rule

_CONFIDENCE_TOKENS = 10  # `p_min` looks at the softmax of this many
_OWN_NOISE = 0x5DEECE66D1CE4E5B  # a sampled draft must not share the noise of the draw that may replace it


def _confidence(scores: NDArray[np.floating]) -> float:
    return float(1 / np.exp(scores - scores.max()).sum())


def _rule_after(job: Job, draft: Draft, n_top: int = 0) -> Rule:
    """Return the job's rule for a drafter. A queued draft has no mask, and nor has one whose mask is late."""
    masks = [] if draft.is_queued else job.masks(draft.tokens)
    return job.rule(draft.tokens, n_top, masks[-1] if len(masks) > len(draft.tokens) else None)


@dataclass(frozen=True)
class Picker:
    """Makes the rules that drafts are drawn by, and decides where a draft ends."""

    mode: DraftSampling
    p_min: float
    cuts_sampled: bool  # whether `p_min` applies to more than greedy drafts

    def _is_greedy(self, job: Job) -> bool:
        return self.mode == "greedy" or job.request.sampling.temperature <= 0

    def _least_confidence(self, job: Job) -> float:
        return self.p_min if self.cuts_sampled or self._is_greedy(job) else 0

    def _proposes(self, job: Job) -> bool:
        return self.mode == "probabilistic" and not self._is_greedy(job)

    def needs_tokens(self, job: Job) -> bool:
        """Whether the host must see each choice before it can make the next rule, or go on."""
        return self._proposes(job) or self._least_confidence(job) > 0

    def rule(self, job: Job, draft: Draft) -> Rule:
        """Return the rule for the drafter's row that follows `draft`."""
        n_top = MAX_PROPOSED - 1 if self._proposes(job) else _CONFIDENCE_TOKENS if self._least_confidence(job) else 0
        rule = _rule_after(job, draft, n_top)
        return rule if self.mode == "coupled" else replace(rule, temperature=0)

    def extend(self, job: Job, draft: Draft, choice: Choice) -> bool:
        """Add what the back end chose by `rule` to the draft, and return whether the draft may go on."""
        if choice.token is None:
            return False
        least = self._least_confidence(job)
        if least and _confidence(np.array([logprob for _, logprob in choice.top[:_CONFIDENCE_TOKENS]])) < least:
            return False
        if self._proposes(job):
            # Any q keeps the trunk's distribution, so a short list will do. A mask may ban all but the choice.
            listed = dict(choice.top) | {choice.token: choice.logprob}
            return self._draw(job, draft, np.array(list(listed)), np.array(list(listed.values())))
        draft.tokens.append(choice.token)
        return choice.token not in job.end_ids

    def block_rule(self, job: Job) -> Rule:
        """Return the one rule for all the rows of a block. It has no mask, and its penalties know none of the block."""
        rule = job.rule(())
        if self._is_greedy(job):
            rule.temperature = 0
        elif self._proposes(job):
            rule.seed ^= _OWN_NOISE
        return rule

    def cut_block(self, job: Job, rows: Iterable[tuple[Choice, Proposal]]) -> Draft:
        """Return the start of a block that is worth verifying, from each row's choice and what it was drawn from."""
        draft, least = Draft(), self._least_confidence(job)
        for choice, proposal in rows:
            if choice.token is None or math.exp(choice.logprob) < least:
                break
            draft.tokens.append(choice.token)
            if self._proposes(job):
                q = dict(proposal)
                draft.proposals.append([(choice.token, q.pop(choice.token)), *q.items()])
            if choice.token in job.end_ids:
                break
        return draft

    def _draw(self, job: Job, draft: Draft, tokens: NDArray[np.integer], scores: NDArray[np.floating]) -> bool:
        rule = _rule_after(job, draft)
        scores = adjusted(rule, tokens, scores)
        if scores.max() == -math.inf:
            return False
        kept, gaps = sampling.cut(scores, rule.top_k, rule.top_p, rule.min_p)
        tokens, log_weights = tokens[kept], gaps / rule.temperature
        token = sampling.draw(tokens, log_weights, rule.seed ^ _OWN_NOISE, rule.position)
        q = dict(zip(tokens.tolist(), (np.exp(log_weights) / np.exp(log_weights).sum()).tolist(), strict=True))
        draft.proposals.append([(token, q.pop(token)), *q.items()])
        draft.tokens.append(token)
        return token not in job.end_ids
