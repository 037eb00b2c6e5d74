"""Drafts from the model's own MTP head."""

from collections.abc import Mapping, Sequence

from ggtool.backends.extents import Extent
from ggtool.engine.build.assembly import Models
from ggtool.engine.drafting.acceptance import AdaptiveLength
from ggtool.engine.drafting.base import Draft
from ggtool.engine.drafting.learned import SerialDrafter
from ggtool.engine.settings import EngineSettings
from ggtool.engine.slot import Slot
from ggtool.models.batch import Span
from ggtool.models.chooser import Choice, Rule


class MtpDrafter(SerialDrafter):
    """Drafts with the MTP head, whose cache is exact only where it was fed the trunk's hidden states.

    Rows made along a draft were fed the head's own, so the accepted ones are read again.
    """

    def __init__(self, name: str, max_length: int, models: Models, settings: EngineSettings) -> None:
        assert models.head
        self._head = models.head
        super().__init__(name, max_length, self._head.memory, models.trunk.recorder.capacity, settings)

    def can_queue(self, slot: Slot) -> bool:
        return not self._picker.needs_tokens(slot.running)

    def queue(self, lengths: Mapping[Slot, int]) -> dict[Slot, Draft]:
        drafts, spans = {slot: Draft(is_queued=True) for slot in lengths}, self._first_spans(lengths)
        for step in range(max(lengths.values())):
            if step:
                spans = {slot: self._next(span, drafts[slot]) for slot, span in spans.items() if step < lengths[slot]}
            rules = [self._picker.rule(slot.running, drafts[slot]) for slot in spans]
            for slot, stand_in in zip(spans, self._head.queue(list(spans.values()), rules), strict=True):
                drafts[slot].tokens.append(stand_in)
            if not step:
                self._note_read(spans)
        return drafts

    def after_pass(self, spans: Mapping[Slot, Span]) -> None:
        rows, own = self._select(spans)
        if rows:
            self._head.remember(rows, own)
        for slot in spans:
            if self._n_unread(slot) > (self._head.max_lag if slot.running.is_decoding else 0):
                self.catch_up(slot)

    def _present(self, slot: Slot, length: int) -> list[Extent]:
        return [*super()._present(slot, length), self._head.state_before(slot.index, length)]

    def _run(self, spans: Mapping[Slot, Span], rules: Sequence[Rule]) -> list[Choice]:
        return self._head.run(list(spans.values()), rules)

    def _read(self, slot: Slot, tokens: Sequence[int], stop: int, n_outputs: int) -> Span:
        reach = self._reaches[slot.index]
        position, images = reach.end - reach.origin, slot.job.images if slot.job else ()
        return Span(slot.index, position, tokens[reach.end : stop], n_outputs, images=images, origin=reach.origin)

    def _next(self, previous: Span, draft: Draft) -> Span:
        position, images = previous.positions.stop, previous.images
        return Span(previous.slot, position, draft.tokens[-1:], n_outputs=1, images=images, origin=previous.origin)


class AdaptiveMtpDrafter(MtpDrafter):
    def __init__(self, name: str, max_length: int, models: Models, settings: EngineSettings) -> None:
        super().__init__(name, max_length, models, settings)
        self._floor, self._lengths = settings.min_adaptive_draft, dict[Slot, AdaptiveLength]()

    def begin(self, slot: Slot) -> None:
        super().begin(slot)
        self._lengths[slot] = AdaptiveLength(self._floor, self.max_length)

    def offer(self, slot: Slot) -> list[float]:
        return super().offer(slot)[: self._lengths[slot].length]

    def learn(self, slot: Slot, n_asked: int, n_accepted: int) -> None:
        super().learn(slot, n_asked, n_accepted)
        self._lengths[slot].add(n_asked, n_accepted)
