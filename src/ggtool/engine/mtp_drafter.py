"""Drafts from the model's own MTP head."""

from collections.abc import Sequence

from ggtool.engine.job import Job
from ggtool.engine.slot import Slot
from ggtool.models.batch import Capacity, Span
from ggtool.models.mtp import MtpHead


class MtpDrafter:
    """The head's cache is true only where it was fed the trunk's hidden states.

    Rows made along a draft were fed the head's own, so the accepted ones are run again. Those
    catch-up rows ride in the next round's first draft pass, ahead of the anchor.
    """

    def __init__(self, head: MtpHead, capacity: Capacity, length: int) -> None:
        self.length = length
        self.head = head
        self._capacity = capacity
        self._n_true = [0] * capacity.n_slots

    def forget(self, slot: Slot) -> None:
        """After the slot was rewound."""
        self._n_true[slot.index] = min(self._n_true[slot.index], len(slot.consumed))

    def observe(self, spans: Sequence[Span], slots: Sequence[Slot]) -> None:
        """After a trunk pass over `spans`, once `slots` know what they kept of it."""
        self.head.remember(spans)
        for slot in slots:
            while len(slot.consumed) - (start := self._n_true[slot.index]) > self.length:
                tokens = slot.consumed[start : start + self._capacity.max_rows]
                self.head.run([Span(slot.index, start, tokens)], [])
                self._n_true[slot.index] += len(tokens)

    def draft(self, jobs: dict[Slot, Job]) -> dict[Slot, list[int]]:
        """Tokens to follow each job's last. A draft never runs past the reply's limit or an end token."""
        drafts: dict[Slot, list[int]] = {slot: [] for slot in jobs}
        limits = {slot: min(self.length, job.n_wanted - 1) for slot, job in jobs.items()}
        spans = {}
        for slot, job in jobs.items():
            if limits[slot] > 0:
                start, self._n_true[slot.index] = self._n_true[slot.index], len(job.tokens)
                spans[slot] = Span(slot.index, start, job.tokens[start:], n_outputs=1)
        while spans:
            rules = [jobs[slot].sampler.rule(jobs[slot].tokens, drafts[slot]) for slot in spans]
            choices = self.head.run(list(spans.values()), rules)
            previous, spans = spans, {}
            for (slot, span), choice in zip(previous.items(), choices, strict=True):
                if choice.token is None:
                    continue
                drafts[slot].append(choice.token)
                if len(drafts[slot]) < limits[slot] and choice.token not in jobs[slot].end_ids:
                    spans[slot] = Span(slot.index, span.positions.stop, [choice.token], n_outputs=1)
        return drafts
