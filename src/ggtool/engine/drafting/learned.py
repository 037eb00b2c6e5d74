"""What the drafters with weights share: a cache of their own, and running acceptance."""

import logging
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ggtool.backends import extents
from ggtool.backends.extents import Extent
from ggtool.engine.drafting.acceptance import Acceptance
from ggtool.engine.drafting.base import Draft, Drafter
from ggtool.engine.drafting.picker import Picker
from ggtool.engine.settings import EngineSettings
from ggtool.engine.slot import DrafterState, Slot
from ggtool.models.batch import Capacity, Span
from ggtool.models.chooser import Choice, Rule
from ggtool.models.memory import Memory

log = logging.getLogger(__name__)

_ROUNDS_TO_JUDGE = 32


@dataclass
class Reach:
    """The positions that a drafter has read, `origin` to `end`. Its own cache counts them from 0.

    RoPE depends only on distances, so it can start anywhere: at the tail of a long prompt, or
    wherever its own cache was lost.
    """

    origin: int = 0
    end: int = 0


class LearnedDrafter(Drafter):
    cuts_sampled = False  # see `Picker`

    def __init__(
        self, name: str, max_length: int, memory: Memory, capacity: Capacity, settings: EngineSettings
    ) -> None:
        super().__init__(name, max_length)
        self._memory, self._capacity = memory, capacity
        self._picker = Picker(settings.draft_sampling, settings.draft_p_min, self.cuts_sampled)
        self._last_position = settings.draft_depth_max or capacity.n_positions
        windows = [cache.shape.window for cache in memory.caches]
        useful = max(windows) if windows and all(windows) else 0
        self._tail = min(filter(None, (settings.ingest_tail, useful)), default=capacity.n_positions)
        self._reaches = [Reach() for _ in range(capacity.n_slots)]
        self._acceptances = [Acceptance(max_length) for _ in range(capacity.n_slots)]
        self._n_rounds = self._n_useful_rounds = 0

    def reach(self, slot: Slot) -> Reach:
        """Return the positions that it has read in a slot. Whoever writes to its `past` must update them."""
        return self._reaches[slot.index]

    def past(self, slot: Slot, positions: range) -> list[Extent]:
        """Return the part of its cache that a checkpoint leaves out. Positions count from its origin."""
        return self._memory.past(slot.index, positions)

    def _earliest_start(self, slot: Slot) -> int:
        """Return the first position that it can still read. Hidden states are gone once the trunk has moved on."""
        return len(slot.consumed)

    def align(self, slot: Slot) -> None:
        """Fit its reach to a slot's sequence that was cut back or replaced, or else start afresh."""
        reach, length, start = self._reaches[slot.index], len(slot.consumed), self._earliest_start(slot)
        if self._memory.can_rewind:
            reach.end = min(reach.end, length)
        if not max(start, reach.origin) <= reach.end <= length:
            reach.origin = reach.end = start

    def begin(self, slot: Slot) -> None:
        self.align(slot)
        reach, tail_start = self._reaches[slot.index], len(slot.running.tokens) - self._tail
        if reach.end < tail_start:
            reach.origin = reach.end = tail_start

    def offer(self, slot: Slot) -> list[float]:
        return self._acceptances[slot.index].odds()

    def learn(self, slot: Slot, n_asked: int, n_accepted: int) -> None:
        self._acceptances[slot.index].add(n_asked, n_accepted)
        self._n_rounds += 1
        self._n_useful_rounds += n_accepted > 0
        if self._n_rounds == _ROUNDS_TO_JUDGE and self._n_useful_rounds <= 1:
            log.warning(
                "%s: acceptance is near zero (%d of %d drafts began right); the drafter may not belong to this model",
                *(self.name, self._n_useful_rounds, self._n_rounds),
            )

    def _end(self, slot: Slot) -> int:
        """Return the position up to which it should have read."""
        return min(len(slot.consumed), self._last_position)

    def _select(self, spans: Mapping[Slot, Span]) -> tuple[list[int], list[Span]]:
        """Return the rows of a trunk pass that it reads, and those rows as spans in its own positions."""
        rows: list[int] = []
        own, first_row = [], 0
        for slot, span in spans.items():
            origin = self._reaches[slot.index].origin
            start, stop = max(0, origin - span.position), min(len(span.tokens), self._last_position - span.position)
            if start < stop:
                rows += range(first_row + start, first_row + stop)
                own.append(Span(slot.index, span.position + start - origin, span.tokens[start:stop]))
            first_row += len(span.tokens)
        return rows, own

    def settle(self, slot: Slot) -> None:
        """Read whatever is pending, since a saved state could not hold that."""
        self.catch_up(slot)

    def _present(self, slot: Slot, length: int) -> list[Extent]:
        return self._memory.present(slot.index, length)

    def _extents(self, slot: Slot, length: int, is_whole: bool) -> list[Extent]:
        return self._present(slot, length) + (self.past(slot, range(length)) if is_whole else [])

    @property
    def state_key(self) -> str:
        """The name of its state in checkpoints and saved slots. An adaptive drafter shares the plain one's."""
        return f"{type(self).__name__.removeprefix('Adaptive')} {self._memory.layout}"

    def save(self, slot: Slot, is_whole: bool) -> DrafterState:
        """Copy its state in a slot: all of it if `is_whole`, or else only what a rewind would lose."""
        self.settle(slot)
        reach = self._reaches[slot.index]
        data = extents.save(self._extents(slot, reach.end - reach.origin, is_whole))
        return DrafterState(reach.origin, reach.end, data)

    def restore(self, slot: Slot, state: DrafterState | None, is_whole: bool) -> None:
        """Load a saved state into a slot. One that does not fit is ignored, and `align` then starts afresh."""
        reach = self._reaches[slot.index]
        if is_whole:
            reach.origin = reach.end = 0
        if state is None or not 0 <= state.origin <= state.end <= self._capacity.n_positions:
            return
        follows = is_whole or not self.past(slot, range(1))
        if follows or (state.origin == reach.origin and state.end <= reach.end):
            parts = self._extents(slot, state.end - state.origin, is_whole)
            if extents.size_of(parts) == len(state.data):
                extents.restore(parts, state.data)
                reach.origin, reach.end = state.origin, state.end


class SerialDrafter(LearnedDrafter):
    """A drafter that runs one pass for each token of a draft, with all slots in it."""

    is_serial = True

    @abstractmethod
    def _run(self, spans: Mapping[Slot, Span], rules: Sequence[Rule]) -> list[Choice]: ...

    @abstractmethod
    def _read(self, slot: Slot, tokens: Sequence[int], stop: int, n_outputs: int) -> Span:
        """Return the span that reads `tokens` from where it has stopped up to position `stop`."""

    @abstractmethod
    def _next(self, previous: Span, draft: Draft) -> Span:
        """Return the span that reads the draft's last token."""

    def _note_read(self, spans: Mapping[Slot, Span]) -> None:
        for slot, span in spans.items():
            self._reaches[slot.index].end = self._reaches[slot.index].origin + span.positions.stop

    def _advance(self, spans: Mapping[Slot, Span], rules: Sequence[Rule]) -> list[Choice]:
        choices = self._run(spans, rules)
        self._note_read(spans)
        return choices

    def _n_unread(self, slot: Slot) -> int:
        return max(0, self._end(slot) - self._reaches[slot.index].end)

    def catch_up(self, slot: Slot) -> None:
        while self._n_unread(slot):
            stop = min(self._end(slot), self._reaches[slot.index].end + self._capacity.max_rows)
            self._advance({slot: self._read(slot, slot.consumed, stop, 0)}, [])

    def _first_spans(self, slots: Collection[Slot]) -> dict[Slot, Span]:
        """Return each slot's span for the first pass: its anchor, after any unread rows if those are few."""
        room = min(self.max_length + 1, self._capacity.max_rows // len(slots) - 1)
        for slot in slots:
            if self._n_unread(slot) > room:
                self.catch_up(slot)
        return {slot: self._read(slot, slot.running.tokens, len(slot.running.tokens), 1) for slot in slots}

    def draft(self, lengths: Mapping[Slot, int]) -> dict[Slot, Draft]:
        drafts, spans = {slot: Draft() for slot in lengths}, self._first_spans(lengths)
        while spans:
            # Only the first pass reads tokens that are certain.
            run = self._run if any(draft.tokens for draft in drafts.values()) else self._advance
            choices = run(spans, [self._picker.rule(slot.running, drafts[slot]) for slot in spans])
            previous, spans = spans, {}
            for (slot, span), choice in zip(previous.items(), choices, strict=True):
                if self._picker.extend(slot.running, drafts[slot], choice) and len(drafts[slot].tokens) < lengths[slot]:
                    spans[slot] = self._next(span, drafts[slot])
        return drafts
