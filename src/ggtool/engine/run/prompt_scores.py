"""Scores prompts: the log-probability of each token after those before it, with the bits that generation gives."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from ggtool.engine.job import Job
from ggtool.engine.prefix import shared_length
from ggtool.engine.request import Scores
from ggtool.models.batch import Span
from ggtool.models.chooser import Adjustment, Rule
from ggtool.models.trunk import Trunk

_MAX_KEPT_PROMPTS = 64
_MAX_KEPT_BYTES = 64 << 20
_FORCING_BIAS = 1e30  # `choose` then picks the token, and reports its log-probability from before the bias


@dataclass(eq=False)
class _Prompt:
    owner: str
    tokens: list[int]
    rows: NDArray[np.float64]  # as in `Scores`. Row i is from the logits at position i, and so is about token i + 1
    n_scored: int = 0  # rows that are filled


class PromptScorer:
    """Scores the prompts of the jobs that ask for it.

    It keeps the latest scores, because the prompt cache can skip a prefix only if that prefix's scores are known.
    """

    def __init__(self, trunk: Trunk) -> None:
        self._trunk = trunk
        self._prompts: WeakKeyDictionary[Job, _Prompt] = WeakKeyDictionary()
        self._kept: list[_Prompt] = []  # oldest first

    def begin(self, job: Job) -> None:
        """Emit the scores that are already known. Call it before the prompt cache places the job."""
        request = job.request
        width = 1 + min(request.n_probs, self._trunk.recorder.arch.n_vocab)
        prompt = self._prompts[job] = _Prompt(
            request.owner, job.tokens.copy(), np.empty((len(job.tokens) - 1, width, 2))
        )
        for other in self._kept if request.cache_prompt else ():
            if other.owner == prompt.owner and other.rows.shape[1] >= width:
                n_shared = min(other.n_scored, shared_length(other.tokens, prompt.tokens) - 1)
                if n_shared > prompt.n_scored:
                    prompt.rows[prompt.n_scored : n_shared] = other.rows[prompt.n_scored : n_shared, :width]
                    prompt.n_scored = n_shared
        job.max_reused = prompt.n_scored
        if prompt.n_scored:
            job.emit(Scores(prompt.rows[: prompt.n_scored]))
        self._kept = [*self._kept, prompt][-_MAX_KEPT_PROMPTS:]
        while sum(each.rows.nbytes for each in self._kept) > _MAX_KEPT_BYTES:
            del self._kept[0]

    def forget(self) -> None:
        self._kept = []

    def score(self, job: Job, span: Span, first_row: int) -> None:
        """Emit the new scores from a span, whose rows began at `first_row` in the pass that has just ended.

        Logits are made for only as many rows at a time as a round has, so this takes no more memory.
        """
        prompt, n_together = self._prompts[job], self._trunk.recorder.capacity.max_outputs
        unscored = range(prompt.n_scored, span.positions.stop)
        for start in unscored[::n_together]:
            positions = range(start, min(start + n_together, unscored.stop))
            tokens = prompt.tokens[positions.start + 1 : positions.stop + 1]
            rules = [Rule(n_top=job.request.n_probs, adjustments=[Adjustment(each, _FORCING_BIAS)]) for each in tokens]
            choices = self._trunk.choose_from_rows([first_row + each - span.position for each in positions], rules)
            for position, token, choice in zip(positions, tokens, choices, strict=True):
                if choice.token != token:
                    return job.fail_as_not_finite(position + 1)
                prompt.rows[position] = [(token, choice.logprob), *choice.top]
        if unscored:
            prompt.n_scored = unscored.stop
            job.emit(Scores(prompt.rows[unscored.start : unscored.stop]))
