"""Drafts from a smaller model with the same vocabulary."""

from collections.abc import Mapping, Sequence

from ggtool.engine.build.assembly import Models
from ggtool.engine.drafting.base import Draft
from ggtool.engine.drafting.learned import SerialDrafter
from ggtool.engine.prefix import shared_length
from ggtool.engine.settings import EngineSettings
from ggtool.engine.slot import DrafterState, Slot
from ggtool.models.batch import Span
from ggtool.models.chooser import Choice, Rule


class SmallModelDrafter(SerialDrafter):
    """Drafts with a smaller model. That needs only tokens, so it reads a reply only when it is asked to draft.

    The rows along a draft stay tentative over all its passes, so that a recurrent model can undo them.
    """

    cuts_sampled = True

    def __init__(self, name: str, max_length: int, models: Models, settings: EngineSettings) -> None:
        assert models.small
        self._model = models.small
        super().__init__(name, max_length, self._model.memory, self._model.recorder.capacity, settings)
        self._tentative: dict[Slot, list[int]] = {}  # the drafts that it has read past its reach

    def _earliest_start(self, slot: Slot) -> int:
        return 0

    def begin(self, slot: Slot) -> None:
        super().begin(slot)
        self._tentative[slot] = []

    def lag(self, slot: Slot) -> int:
        return self._n_unread(slot)

    def settle(self, slot: Slot) -> None:
        return

    def restore(self, slot: Slot, state: DrafterState | None, is_whole: bool) -> None:
        super().restore(slot, state, is_whole)
        self._tentative[slot] = []

    def after_pass(self, spans: Mapping[Slot, Span]) -> None:
        for slot in spans:
            if not slot.running.is_decoding:
                self.catch_up(slot)

    def _run(self, spans: Mapping[Slot, Span], rules: Sequence[Rule]) -> list[Choice]:
        choices = self._model.run(list(spans.values()), rules)
        for slot, span in spans.items():
            self._tentative[slot] = [*self._tentative[slot], *span.tokens] if span.n_tentative else []
        return choices

    def _read(self, slot: Slot, tokens: Sequence[int], stop: int, n_outputs: int) -> Span:
        reach = self._reaches[slot.index]
        n_kept = shared_length(self._tentative[slot], tokens[reach.end : stop - 1])
        start = reach.end + n_kept
        return Span(slot.index, start - reach.origin, tokens[start:stop], n_outputs, n_kept)

    def _next(self, previous: Span, draft: Draft) -> Span:
        n = len(draft.tokens)
        return Span(previous.slot, previous.positions.stop, draft.tokens[-1:], 1, n_kept=n - 1, n_tentative=n)
