"""Drafts from a DFlash or DFlash2 file, a block at a time."""

from collections.abc import Mapping
from itertools import islice, repeat

from ggtool.engine.build.assembly import Models
from ggtool.engine.drafting.base import Draft
from ggtool.engine.drafting.learned import LearnedDrafter
from ggtool.engine.settings import EngineSettings
from ggtool.engine.slot import Slot
from ggtool.models.batch import Span
from ggtool.models.chooser import Rule


class DflashDrafter(LearnedDrafter):
    """Drafts every slot's block in one program, which also draws the tokens."""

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
        """Note which rows were kept. It has read every row of every pass already."""
        reach = self._reaches[slot.index]
        reach.end = max(reach.origin, self._end(slot))

    def _inputs(self, lengths: Mapping[Slot, int]) -> tuple[list[Span], list[Rule]]:
        blocks = []
        for slot, length in lengths.items():
            position = len(slot.consumed) - self._reaches[slot.index].origin
            blocks.append(self._model.block(slot.index, position, slot.running.tokens[-1], length))
        return blocks, [self._picker.block_rule(slot.running) for slot in lengths]

    def can_queue(self, slot: Slot) -> bool:
        return not self._picker.needs_tokens(slot.running)

    def queue(self, lengths: Mapping[Slot, int]) -> dict[Slot, Draft]:
        stand_ins = iter(self._model.queue(*self._inputs(lengths)))
        return {slot: Draft(list(islice(stand_ins, length)), is_queued=True) for slot, length in lengths.items()}

    def draft(self, lengths: Mapping[Slot, int]) -> dict[Slot, Draft]:
        choices = self._model.run(*self._inputs(lengths))
        is_proposed = self._picker.mode == "probabilistic"
        rows = zip(choices, self._model.proposals(len(choices)) if is_proposed else repeat(()), strict=False)
        return {slot: self._picker.cut_block(slot.running, list(islice(rows, n))) for slot, n in lengths.items()}
