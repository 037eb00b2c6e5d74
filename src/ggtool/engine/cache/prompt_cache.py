"""Reuse of what earlier requests have read.

A sequence that must give up its slot is parked. It leaves its keys and values where they are, and
gets a host copy of a page only when that page is about to be overwritten. Recurrent state and the ring of a
coarse cache's recent positions cannot be cut back, so a model with either resumes only from a checkpoint or
from a sequence's end.
"""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ggtool.backends import extents
from ggtool.backends.extents import Bytes, Extent
from ggtool.engine.cache.spacing import NEAR, checkpoint_lengths, least_useful
from ggtool.engine.drafting.learned import LearnedDrafter
from ggtool.engine.job import Job
from ggtool.engine.prefix import shared_length
from ggtool.engine.slot import Checkpoint, DrafterState, Slot
from ggtool.models.trunk import Trunk
from ggtool.rounding import ceil_div, round_up

log = logging.getLogger(__name__)

PAGE = 256  # positions. Saved slots are written in these
_SPARE_PARKED = 16  # beyond one for each slot
_LEAST_PARKED = 64  # tokens


@dataclass(eq=False)
class Parked:
    """A sequence that has given up its slot. `index` is that slot, which holds the pages missing from `pages`."""

    index: int
    consumed: list[int]
    n_prompt: int
    last_used: int
    checkpoints: list[Checkpoint]
    drafters: Mapping[str, DrafterState]
    owner: str = ""
    pages: dict[int, Bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class _Match:
    source: Slot | Parked
    n_shared: int
    n_reusable: int


def _arrays(sequence: Slot | Parked) -> Iterator[Bytes]:
    for checkpoint in sequence.checkpoints:
        yield checkpoint.state
        yield from (state.data for state in checkpoint.drafters.values())
    if isinstance(sequence, Parked):
        yield from sequence.pages.values()
        yield from (state.data for state in sequence.drafters.values())


def _is_abandoned(sequence: Slot | Parked, n_shared: int) -> bool:
    """Whether a prompt that shares this much leaves it for another conversation, and not just for another reply."""
    return min(len(sequence.consumed), sequence.n_prompt) - n_shared >= _LEAST_PARKED


class PromptCache:
    def __init__(
        self,
        trunk: Trunk,
        drafters: Sequence[LearnedDrafter],
        slots: Sequence[Slot],
        end_ids: Collection[int],
        max_bytes: int,
        max_checkpoints: int,
    ) -> None:
        self._memory, self._n_positions = trunk.memory, trunk.recorder.capacity.n_positions
        self._backend = trunk.recorder.backend
        self._drafters, self._slots, self._end_ids = drafters, slots, end_ids
        self._max_bytes, self._max_checkpoints = max_bytes, max_checkpoints if max_bytes else 0
        self._parked: list[Parked] = []
        self._n_requests = 0
        self.on_checkpoint: Callable[[Slot, Checkpoint], None] | None = None  # if set, they are taken for any model

    @property
    def n_bytes(self) -> int:
        """The host memory in use. A copy that several sequences share counts once."""
        sequences: list[Slot | Parked] = [*self._slots, *self._parked]
        return sum({id(array): array.nbytes for each in sequences for array in _arrays(each)}.values())

    def page(self, slot_index: int, page: int, length: int | None = None) -> list[Extent]:
        return self._memory.past(slot_index, range(page * PAGE, min((page + 1) * PAGE, length or self._n_positions)))

    def make_room(self, slot: Slot, length: int) -> None:
        """Reserve disk for that many positions before they are touched. On the CPU it may raise DiskFullError."""
        self._backend.reserve_disk(slot.index, round_up(length, PAGE))

    def protect(self, slot: Slot, positions: range) -> None:
        """Copy out what parked sequences still need of these positions. Call it before they are written."""
        if not self._parked:
            return
        for page in range(positions.start // PAGE, ceil_div(positions.stop, PAGE)):
            first = max(positions.start, page * PAGE)
            if owners := [
                p for p in self._parked if p.index == slot.index and len(p.consumed) > first and page not in p.pages
            ]:
                data = extents.save(self.page(slot.index, page))
                for owner in owners:
                    owner.pages[page] = data
                self.trim()

    def checkpoint(self, slot: Slot) -> Checkpoint:
        state = extents.save(self._memory.present(slot.index, len(slot.consumed), slot.n_kept))
        drafters = {drafter.state_key: drafter.save(slot, is_whole=False) for drafter in self._drafters}
        return Checkpoint(len(slot.consumed), slot.n_kept, state, drafters)

    def note_progress(self, slot: Slot) -> None:
        """Take a checkpoint if one is due. Call it after each pass over a prompt."""
        if slot.cuts[:1] == [len(slot.consumed)]:
            del slot.cuts[0]
            slot.checkpoints.append(checkpoint := self.checkpoint(slot))
            if self.on_checkpoint:
                self.on_checkpoint(slot, checkpoint)
            self._limit_checkpoints(slot)

    def _limit_checkpoints(self, slot: Slot) -> None:
        if len(slot.checkpoints) > self._max_checkpoints:
            self._thin(slot)
        self.trim()

    def _plan_cuts(self, slot: Slot, job: Job) -> None:
        slot.cuts = []
        if self.on_checkpoint or (self._max_checkpoints and not self._memory.can_rewind):
            existing = [checkpoint.length for checkpoint in slot.checkpoints]
            slot.cuts = checkpoint_lengths(
                job.tokens, len(slot.consumed), existing, self._end_ids, slot.parting, job.request.scores_prompt
            )

    def resume(self, slot: Slot, checkpoint: Checkpoint) -> None:
        """Take the slot on to a checkpoint of its job's prompt, whose pages it must already hold."""
        slot.consumed = slot.running.tokens[: checkpoint.length]
        slot.checkpoints = [*slot.checkpoints, checkpoint]
        self._rewind(slot, checkpoint.length)
        self._plan_cuts(slot, slot.running)
        self._limit_checkpoints(slot)

    def freeze(self, slot: Slot) -> Parked:
        """Return a snapshot with a checkpoint at its end. Its pages stay good until the slot is written to."""
        earlier = [checkpoint for checkpoint in slot.checkpoints if checkpoint.length < len(slot.consumed)]
        drafters = {drafter.state_key: drafter.save(slot, is_whole=True) for drafter in self._drafters}
        checkpoints = [*earlier, self.checkpoint(slot)]
        tokens = slot.consumed.copy()
        return Parked(slot.index, tokens, slot.n_prompt, slot.last_used, checkpoints, drafters, slot.owner)

    def vacate(self, slot: Slot, n_shared: int = 0) -> None:
        """Park the slot's sequence, if what follows it there would lose much of it."""
        if self._max_bytes and _is_abandoned(slot, n_shared):
            self._parked.append(self.freeze(slot))

    def thaw(self, slot: Slot, source: Parked, length: int) -> None:
        """Make the slot the first `length` tokens of `source`, whose pages it must already hold."""
        for drafter in self._drafters:
            drafter.restore(slot, source.drafters.get(drafter.state_key), is_whole=True)
        slot.consumed, slot.checkpoints, slot.n_prompt = source.consumed.copy(), source.checkpoints, source.n_prompt
        self._rewind(slot, length)

    def _rewind(self, slot: Slot, length: int) -> None:
        del slot.consumed[length:]
        slot.checkpoints, slot.n_kept = [each for each in slot.checkpoints if each.length <= length], 0
        for checkpoint in (each for each in slot.checkpoints if each.length == length):
            extents.restore(self._memory.present(slot.index, length, checkpoint.n_kept), checkpoint.state)
            slot.n_kept = checkpoint.n_kept
            for drafter in self._drafters:
                drafter.restore(slot, checkpoint.drafters.get(drafter.state_key), is_whole=False)
        for drafter in self._drafters:
            drafter.align(slot)

    def erase(self, slot: Slot) -> None:
        """Forget its sequence, and those that were parked from it."""
        self._parked = [parked for parked in self._parked if parked.index != slot.index]
        self.clear(slot)

    def clear(self, slot: Slot) -> None:
        self.thaw(slot, Parked(slot.index, [], 0, 0, [], {}), 0)

    def _match(self, source: Slot | Parked, job: Job) -> _Match:
        """Measure how much of the prompt `source` can supply."""
        if source.owner != job.request.owner:
            return _Match(source, 0, 0)
        n_shared = min(shared_length(source.consumed, job.tokens), job.max_reused)
        if not job.request.cache_prompt:
            return _Match(source, n_shared, 0)
        if self._memory.can_rewind or (isinstance(source, Slot) and n_shared == len(source.consumed)):
            return _Match(source, n_shared, n_shared)
        lengths = (checkpoint.length for checkpoint in source.checkpoints if checkpoint.length <= n_shared)
        return _Match(source, n_shared, max(lengths, default=0))

    def _move(self, source: Slot | Parked, n_shared: int, length: int, slot: Slot) -> None:
        original = source if isinstance(source, Parked) else self.freeze(source)
        donor = replace(original)  # `protect` may thin the original meanwhile
        for page in range(ceil_div(length, PAGE)):
            if page in donor.pages or donor.index != slot.index:
                self.protect(slot, range(page * PAGE, (page + 1) * PAGE))
                data = donor.pages[page] if page in donor.pages else extents.save(self.page(donor.index, page))
                extents.restore(self.page(slot.index, page), data)
        self.thaw(slot, donor, length)
        if original in self._parked and not _is_abandoned(original, n_shared):
            self._parked.remove(original)

    def _pick_slot(self, best: _Match, free: Sequence[Slot]) -> Slot:
        """Return a conversation's own slot, or for a new one an empty slot or that with the least to lose."""
        home = self._slots[best.source.index]
        if home in free and best.n_reusable and not _is_abandoned(best.source, best.n_shared):
            return home
        return min(free, key=self._worth)

    def place(self, job: Job, free: Sequence[Slot]) -> Slot:
        """Pick one of `free` for the job, and leave in it as much of the prompt as is to be had."""
        self._n_requests += 1
        sources: list[Slot | Parked] = [*self._slots, *self._parked]
        matches = [self._match(source, job) for source in sources]
        # Copying has a cost too.
        best = max(
            matches, key=lambda match: (match.n_reusable - NEAR * (match.source not in free), match.source in free)
        )
        slot = self._pick_slot(best, free)
        own = matches[slot.index]
        if own.n_reusable + NEAR >= best.n_reusable:
            best = own
        self.make_room(slot, len(best.source.consumed))
        nearest = max(matches, key=lambda match: match.n_shared)
        self._explain(slot, job, nearest, best.n_reusable)
        may_part_again = job.request.scores_prompt or _is_abandoned(nearest.source, nearest.n_shared)
        slot.parting = nearest.n_shared if may_part_again else 0

        self.vacate(slot, own.n_shared)
        if best.source is not slot:
            self._move(best.source, best.n_shared, best.n_reusable, slot)
        elif best.n_reusable < len(slot.consumed):
            self._rewind(slot, best.n_reusable)
        slot.n_prompt, slot.last_used, slot.owner = len(job.tokens), self._n_requests, job.request.owner
        self._plan_cuts(slot, job)
        self.trim()
        return slot

    def _explain(self, slot: Slot, job: Job, nearest: _Match, n_reused: int) -> None:
        n_shared, n_known = nearest.n_shared, min(len(nearest.source.consumed), job.max_reused)
        if n_known - n_reused <= NEAR or nearest.source.owner != job.request.owner:
            return
        reasons = [f"it differs from the nearest cached one at token {n_shared}"] if n_shared < n_known else []
        if not job.request.cache_prompt:
            reasons = ["cache_prompt is off"]
        elif n_reused < n_shared:
            reasons.append(f"there is no checkpoint from {n_reused + 1} to {n_shared}")
        log.info(
            "slot %d reuses %d of a prompt's %d tokens: %s",
            slot.index,
            n_reused,
            len(job.tokens),
            ", and ".join(reasons),
        )

    def _worth(self, sequence: Slot | Parked) -> float:
        return len(sequence.consumed) / (1 + self._n_requests - sequence.last_used)

    def _thin(self, sequence: Slot | Parked) -> None:
        doomed = sequence.checkpoints[least_useful([checkpoint.length for checkpoint in sequence.checkpoints])]
        sequence.checkpoints = [checkpoint for checkpoint in sequence.checkpoints if checkpoint is not doomed]

    def trim(self) -> None:
        """Evict down to the limits. Checkpoints go before any sequence, and a short sequence before a long one."""
        while len(self._parked) > len(self._slots) + _SPARE_PARKED:
            self._parked.remove(min(self._parked, key=self._worth))
        while self.n_bytes > self._max_bytes:
            sequences: list[Slot | Parked] = [*self._slots, *self._parked]
            if len((richest := max(sequences, key=lambda each: len(each.checkpoints))).checkpoints) > 2:
                self._thin(richest)
                continue
            poorest = min((each for each in sequences if isinstance(each, Parked) or each.checkpoints), key=self._worth)
            if isinstance(poorest, Parked):
                self._parked.remove(poorest)
            else:
                self._thin(poorest)
