"""Decides which drafter each slot uses in a round, and for how many tokens."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter

from ggtool.engine.drafting.base import LEAST_ODDS, Drafter
from ggtool.engine.drafting.costs import CostCurve
from ggtool.engine.slot import Slot

_LAG_PER_ROUND = 8  # catching up on this many tokens costs about as much time as one draft saves
# Guesses at a verified row's cost and a draft pass's, as shares of a one-row pass, until they are timed.
_FIRST_ROW_COST = 0.15
_FIRST_DRAFT_COST = 0.02


@dataclass(slots=True)
class Offer:
    drafter: Drafter
    odds: Sequence[float]  # that the draft is accepted up to each token. They never rise


_Row = tuple[float, Slot, Drafter, int]  # a draft token's odds, and its place in its draft from 1


def _rows_of(slot: Slot, offer: Offer) -> list[_Row]:
    return [(odds, slot, offer.drafter, depth) for depth, odds in enumerate(offer.odds, 1)]


def _likeliest_rows(offers: Mapping[Slot, Offer], max_rows: int) -> list[_Row]:
    rows = [row for slot, offer in offers.items() for row in _rows_of(slot, offer)]
    return sorted(rows, key=itemgetter(0), reverse=True)[:max_rows]


def _cut(offers: Mapping[Slot, Offer], rows: Sequence[_Row]) -> dict[Slot, Offer]:
    lengths = {slot: depth for _, slot, _, depth in rows}
    return {slot: Offer(each.drafter, each.odds[: lengths[slot]]) for slot, each in offers.items() if slot in lengths}


class Planner:
    """Takes each slot's first offer whole, as far as the rows allow."""

    measures_costs = False  # one that does is slower, so on a GPU it plans the next round during this one

    def plan(self, offers: Mapping[Slot, Sequence[Offer]], max_rows: int) -> dict[Slot, Offer]:
        """Return the offers to take. `offers` has every slot that decodes, and `max_rows` leaves out their anchors."""
        first = {slot: own[0] for slot, own in offers.items() if own}
        return _cut(first, _likeliest_rows(first, max_rows))

    def add_cost(self, drafter: Drafter | None, size: int, seconds: float) -> None:
        """Note the time of this round's longest draft by `drafter`, or with None of its verify pass."""
        return


class MeasuringPlanner(Planner):
    """Takes the drafts that give the most tokens a second, which may be none."""

    measures_costs = True

    def __init__(self) -> None:
        self._regimes: dict[tuple[int, int], dict[Drafter | None, CostCurve]] = {}
        self._curves: dict[Drafter | None, CostCurve] = {}
        self._n_passed_over: Counter[tuple[Slot, Drafter]] = Counter()

    def _enter_regime(self, slots: Collection[Slot]) -> None:
        """Select the cost curves for this number of slots, and for this doubling of the positions that they hold."""
        depth = (sum(len(slot.consumed) for slot in slots) >> 11).bit_length()
        self._curves = self._regimes.setdefault((len(slots), depth), {})

    def add_cost(self, drafter: Drafter | None, size: int, seconds: float) -> None:
        n_passes = size if drafter and drafter.is_serial else 1
        if drafter not in self._curves:
            self._curves[drafter] = CostCurve()
        self._curves[drafter].add(size // n_passes, seconds / n_passes)

    def _count_best_rows(self, rows: Sequence[_Row], n_slots: int) -> tuple[float, int]:
        """Return the most tokens a second that the first of those rows can give, and how many rows that takes."""
        verify, depths, n_tokens = self._curves.get(None), dict[Drafter, int](), float(n_slots)
        best_rate, n_best = n_tokens / (verify.seconds(n_slots) if verify else 1), 0
        draft_seconds, n_guessed_passes = 0.0, 0
        for n_rows, (odds, _, drafter, depth) in enumerate(rows, 1):
            if odds < LEAST_ODDS:
                break
            if depth > depths.get(drafter, 0):
                depths[drafter] = depth
                draft_seconds, n_guessed_passes = self._draft_cost(depths)
            if verify:
                seconds = verify.seconds(n_slots + n_rows) * (1 + _FIRST_DRAFT_COST * n_guessed_passes) + draft_seconds
            else:
                seconds = 1 + _FIRST_ROW_COST * n_rows
            if (rate := (n_tokens := n_tokens + odds) / seconds) > best_rate:
                best_rate, n_best = rate, n_rows
        return best_rate, n_best

    def _draft_cost(self, depths: Mapping[Drafter, int]) -> tuple[float, int]:
        """Return the seconds of the drafters that have been timed, and the passes of those that have not."""
        seconds, n_guessed_passes = 0.0, 0
        for drafter, depth in depths.items():
            n_passes = depth if drafter.is_serial else 1
            if known := self._curves.get(drafter):
                seconds += n_passes * known.seconds(depth // n_passes)
            else:
                n_guessed_passes += n_passes
        return seconds, n_guessed_passes

    def _is_worth_its_lag(self, slot: Slot, drafter: Drafter) -> bool:
        """Whether a drafter should catch up now. It waits until waiting has cost as much as catching up will."""
        if drafter.lag(slot) <= drafter.max_length + 1 + _LAG_PER_ROUND * self._n_passed_over[slot, drafter]:
            self._n_passed_over[slot, drafter] = 0
            return True
        self._n_passed_over[slot, drafter] += 1
        return False

    def _pick(self, slot: Slot, offers: Sequence[Offer], n_slots: int, max_rows: int) -> Offer | None:
        """Return the slot's best offer. For a slot that is alone, it is cut to its best length."""
        if n_slots > 1 and len(offers) == 1:
            return offers[0] if self._is_worth_its_lag(slot, offers[0].drafter) else None
        rated = [(*self._count_best_rows(_rows_of(slot, each)[:max_rows], n_slots), each) for each in offers]
        for _, n_rows, offer in sorted(rated, key=itemgetter(0), reverse=True):
            # A draft pass that one slot cannot pay for may still pay when several share it.
            if (n_rows or n_slots > 1) and self._is_worth_its_lag(slot, offer.drafter):
                return offer if n_slots > 1 else Offer(offer.drafter, offer.odds[:n_rows])
        return None

    def plan(self, offers: Mapping[Slot, Sequence[Offer]], max_rows: int) -> dict[Slot, Offer]:
        self._enter_regime(offers)
        picks = {slot: self._pick(slot, own, len(offers), max_rows) for slot, own in offers.items()}
        picked = {slot: offer for slot, offer in picks.items() if offer}
        if len(offers) == 1:
            return picked
        rows = _likeliest_rows(picked, max_rows)
        return _cut(picked, rows[: self._count_best_rows(rows, len(offers))[1]])
