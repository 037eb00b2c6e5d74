"""The chain of drafters, which makes each round's drafts and learns from how they fare."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name

from ggtool.engine.build.assembly import Layout, Models
from ggtool.engine.build.drafter_kinds import DRAFTERS
from ggtool.engine.drafting.base import Draft, Drafter
from ggtool.engine.drafting.learned import LearnedDrafter
from ggtool.engine.drafting.planner import MeasuringPlanner, Offer, Planner
from ggtool.engine.settings import EngineSettings
from ggtool.engine.slot import Slot
from ggtool.errors import GgtoolError

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Queued:
    drafter: Drafter
    drafts: dict[Slot, Draft]
    host_seconds: float


@dataclass(slots=True)
class _Plan:
    offers: dict[Slot, list[Offer]]
    chosen: dict[Slot, Offer]  # cut to the lengths to draft
    is_alone: bool


class Chain:
    """Runs the drafters for each round. On a GPU, drafts are queued with their verify pass, and `resolve` follows."""

    def __init__(self, models: Models, layout: Layout, settings: EngineSettings) -> None:
        self.drafters: list[Drafter] = [
            resolve_name(f"{__package__}.{DRAFTERS[name].implementation}")(name, length, models, settings)
            for name, length in layout.drafts.items()
        ]
        self.learned = [drafter for drafter in self.drafters if isinstance(drafter, LearnedDrafter)]
        self.planner = MeasuringPlanner() if settings.spec_type == "auto" else Planner()
        backend = models.trunk.recorder.backend
        self._chooser, self._stopwatch = models.trunk.chooser, backend.stopwatch
        # A second drafter with passes of its own would wait for them, and so for whatever was queued.
        self.queues_drafts = backend.is_queued and len(self.learned) == 1
        self._queued: _Queued | None = None
        self._next_plan: _Plan | None = None
        self._band = settings.width_band
        self._last_position = settings.draft_depth_max or layout.capacity.n_positions
        self._suppliers: dict[Slot, Drafter] = {}  # of this round's drafts
        self._stopped: set[Slot] = set()

    def __str__(self) -> str:
        lengths = ", ".join(f"{drafter.name} up to {drafter.max_length}" for drafter in self.drafters)
        measured = ", by measured cost" if self.planner.measures_costs else ""
        return f"drafts by {lengths}{measured}" if lengths else "no drafting"

    def begin(self, slot: Slot) -> None:
        self._stopped.discard(slot)
        self._next_plan = None
        for drafter in self.drafters:
            drafter.begin(slot)

    def _offers(self, slot: Slot) -> list[Offer]:
        """Return what each drafter offers for a slot. A draft never runs past the reply's limit."""
        if len(slot.consumed) >= self._last_position:
            if slot not in self._stopped:
                log.info(
                    "slot %d: drafting stops at position %d, by --spec-draft-depth-max", slot.index, self._last_position
                )
                self._stopped.add(slot)
            return []
        offers = (Offer(drafter, drafter.offer(slot)[: slot.running.n_wanted - 1]) for drafter in self.drafters)
        return [offer for offer in offers if offer.odds]

    def _queue(self, drafter: Drafter, lengths: Mapping[Slot, int]) -> dict[Slot, Draft]:
        start = time.perf_counter()
        self._stopwatch.start()
        drafts = drafter.queue(lengths)
        self._stopwatch.stop()
        self._queued = _Queued(drafter, drafts, time.perf_counter() - start)
        return drafts

    def _ask(self, drafter: Drafter, lengths: Mapping[Slot, int]) -> dict[Slot, Draft]:
        try:
            for slot in lengths:
                if drafter.lag(slot) > drafter.max_length + 1:
                    drafter.catch_up(slot)
            if self.queues_drafts and all(map(drafter.can_queue, lengths)):
                return self._queue(drafter, lengths)
            start = time.perf_counter()
            drafts = drafter.draft(lengths)
        except (GgtoolError, MemoryError) as error:
            log.warning("%s gave no draft in this round: %s", drafter.name, error or "out of memory")
            return {}
        depth = max(1, *(len(draft.tokens) for draft in drafts.values()))
        self.planner.add_cost(drafter, depth, time.perf_counter() - start)
        self._credit(drafter, drafts)
        return {slot: draft for slot, draft in drafts.items() if draft.tokens}

    def _credit(self, drafter: Drafter, drafts: Mapping[Slot, Draft]) -> None:
        for slot, draft in drafts.items():
            if draft.tokens:
                self._suppliers[slot] = drafter
            else:
                drafter.learn(slot, 1, 0)

    def resolve(self) -> float:
        """Put tokens for the stand-ins while the pass runs, and cut each draft where its drafter would have stopped.

        Returns the seconds of the pass that went on waiting for the drafts.
        """
        if (queued := self._queued) is None:
            return 0
        self._queued, longest = None, max([len(draft.tokens) for draft in queued.drafts.values()])
        for slot, draft in queued.drafts.items():
            stand_ins, draft.tokens = draft.tokens, []
            for token in map(self._chooser.resolve, stand_ins):
                if token is not None:
                    draft.tokens.append(token)
                if token is None or token in slot.running.end_ids:
                    break
        seconds = max(queued.host_seconds, self._stopwatch.seconds())
        self.planner.add_cost(queued.drafter, longest, seconds)
        self._credit(queued.drafter, queued.drafts)
        return seconds - queued.host_seconds

    def _plan(self, slots: Sequence[Slot], is_alone: bool) -> _Plan:
        offers = {slot: self._offers(slot) for slot in slots}
        max_rows = max(drafter.max_length for drafter in self.drafters) if is_alone else self._band - len(slots)
        return _Plan(offers, self.planner.plan(offers, max(0, max_rows)), is_alone)

    def plan_ahead(self, slots: Sequence[Slot], is_alone: bool) -> None:
        """Plan the next round's drafts while the card works on this one, by what is known so far."""
        if slots and self.queues_drafts and self.planner.measures_costs:
            self._next_plan = self._plan(slots, is_alone)

    def _can_deliver(self, slot: Slot, offer: Offer) -> bool:
        """Whether an offer that was made a round ago stands. A copy's does only if its match has gone on since."""
        if len(slot.consumed) >= self._last_position or len(offer.odds) >= slot.running.n_wanted:
            return False
        return offer.drafter in self.learned or max(offer.drafter.offer(slot), default=0) >= offer.odds[0]

    def _still_holds(self, plan: _Plan, slots: Sequence[Slot], is_alone: bool) -> bool:
        has_same_slots = (list(plan.offers), plan.is_alone) == (slots, is_alone)
        return has_same_slots and all(self._can_deliver(slot, offer) for slot, offer in plan.chosen.items())

    def draft(self, slots: Sequence[Slot], is_alone: bool) -> dict[Slot, Draft]:
        """Return this round's drafts. A slot whose drafter comes up empty gives its rows to the next in the chain."""
        self._suppliers, plan, self._next_plan = {}, self._next_plan, None
        if not (self.drafters and slots):
            return {}
        if plan is None or not self._still_holds(plan, slots, is_alone):
            plan = self._plan(slots, is_alone)
        offers, planned = plan.offers, plan.chosen
        drafts: dict[Slot, Draft] = {}
        for drafter in self.drafters:
            if lengths := {slot: len(offer.odds) for slot, offer in planned.items() if offer.drafter is drafter}:
                drafts |= self._ask(drafter, lengths)
            for slot in lengths.keys() - drafts.keys():
                place = [offer.drafter for offer in offers[slot]].index(drafter)
                for offer in offers[slot][place + 1 : place + 2]:
                    planned[slot] = Offer(offer.drafter, offer.odds[: lengths[slot]])
        return drafts

    def learn(self, slot: Slot, n_verified: int, n_accepted: int) -> None:
        self._suppliers[slot].learn(slot, n_verified, n_accepted)
