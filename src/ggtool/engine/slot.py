"""One sequence's place in the KV cache and the recurrent state."""

from dataclasses import dataclass, field

from ggtool.engine.job import Job


@dataclass(eq=False)
class Slot:
    index: int
    job: Job | None = None
    consumed: list[int] = field(default_factory=list)  # the tokens that the trunk has read and kept
    n_kept: int = 0  # the last of those: accepted drafts, which the next pass folds into the recurrent state

    def n_reusable(self, job: Job, can_rewind: bool) -> int:
        """How much of a prompt need not be read again. Its last token always is, for the logits."""
        if not job.request.cache_prompt:
            return 0
        pairs = zip(self.consumed, job.tokens[:-1], strict=False)
        n_shared = next(
            (i for i, (old, new) in enumerate(pairs) if old != new), min(len(self.consumed), len(job.tokens) - 1)
        )
        return n_shared if can_rewind or n_shared == len(self.consumed) else 0

    def rewind(self, n_tokens: int) -> None:
        if n_tokens < len(self.consumed):
            del self.consumed[n_tokens:]
            self.n_kept = 0
