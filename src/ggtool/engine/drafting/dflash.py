"""Drafts from a DFlash or DFlash2 file, a block at a time."""

from collections.abc import Mapping

import numpy as np

from ggtool.engine.assembly import Models
from ggtool.engine.drafting.base import Draft
from ggtool.engine.drafting.learned import LearnedDrafter
from ggtool.engine.settings import EngineSettings
from ggtool.engine.slot import Slot
from ggtool.models.batch import Span
from ggtool.models.chooser import Rule

_CANDIDATES = 32  # for each row, without a selector


class DflashDrafter(LearnedDrafter):
    """A row's penalties and mask depend on the rows before it. So the pass lists candidates, and a walk picks."""

    def __init__(self, name: str, max_length: int, models: Models, settings: EngineSettings) -> None:
        assert models.dflash and models.trunk.taps
        self._model, self._taps = models.dflash, models.trunk.taps
        super().__init__(name, max_length, self._model.memory, models.trunk.recorder.capacity, settings)

    def before_pass(self, spans: Mapping[Slot, Span]) -> None:
        self._taps.select(self._select(spans)[0])

    def after_pass(self, spans: Mapping[Slot, Span]) -> None:
        if own := self._select(spans)[1]:
            self._model.ingest(own)

    def catch_up(self, slot: Slot) -> None:
        """It has read every row of every pass, so it only has to note which were kept."""
        reach = self._reaches[slot.index]
        reach.end = max(reach.origin, self._end(slot))

    def draft(self, lengths: Mapping[Slot, int]) -> dict[Slot, Draft]:
        shape, selector, anchors = self._model.shape, self._model.selector, [s.running.tokens[-1] for s in lengths]
        spans = [
            Span(
                slot.index, len(slot.consumed) - self._reaches[slot.index].origin, [anchor] + [shape.mask_token] * n, n
            )
            for (slot, n), anchor in zip(lengths.items(), anchors, strict=True)
        ]
        rule = Rule(n_top=shape.selector.n_candidates if shape.selector else _CANDIDATES)
        choices = self._model.run(spans, [rule] * sum(lengths.values()))
        # The list of a row with no choice is stale, and may name anything.
        tops = np.array([[(0, np.nan)] * len(c.top) if c.token is None else c.top for c in choices])
        candidates, logits = tops[..., 0].astype(np.int64), tops[..., 1]
        if selector:
            predecessors, successors, hidden = selector.factors([*candidates.ravel().tolist(), *anchors], len(choices))

        drafts, first_row, k = {slot: Draft() for slot in lengths}, 0, candidates.shape[1]
        for index, (slot, draft) in enumerate(drafts.items()):
            previous = candidates.size + index  # a place in the list that was looked up
            for row in range(first_row, first_row + lengths[slot]):
                scores = logits[row]
                if selector:
                    scores = scores + successors[row * k : (row + 1) * k] @ (predecessors[previous] * hidden[row])
                if not self._picker.extend_from(slot.running, draft, candidates[row], scores):
                    break
                previous = row * k + candidates[row].tolist().index(draft.tokens[-1])
            first_row += lengths[slot]
        return drafts
