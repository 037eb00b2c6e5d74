"""Which drafter each slot uses in a round, and for how many tokens."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter

from ggtool.engine.drafting.base import LEAST_ODDS, Drafter
from ggtool.engine.drafting.costs import CostCurve
from ggtool.engine.slot import Slot

_LAG_PER_ROUND = 8  # reading this many tokens costs a drafter about what one of its drafts gains
# Before anything is timed, in passes of one row.
_FIRST_ROW_COST = 0.15
_FIRST_DRAFT_COST = 0.02


@dataclass(slots=True)
class Offer:
    drafter: Drafter
    odds: Sequence[float]  # that the draft is accepted up to each token. They never rise


def _likeliest_rows(offers: Mapping[Slot, Offer], max_rows: int) -> list[tuple[float, Slot]]:
    rows = [(odds, slot) for slot, offer in offers.items() for odds in offer.odds]
    return sorted(rows, key=itemgetter(0), reverse=True)[:max_rows]


def _cut(offers: Mapping[Slot, Offer], rows: Sequence[tuple[float, Slot]]) -> dict[Slot, Offer]:
    slots = [slot for _, slot in rows]
    return {slot: Offer(offer.drafter, offer.odds[:n]) for slot, offer in offers.items() if (n := slots.count(slot))}


class Planner:
    """Takes each slot's first offer whole, as far as the rows allow."""

    def plan(self, offers: Mapping[Slot, Sequence[Offer]], max_rows: int) -> dict[Slot, Offer]:
        """`offers` has every slot that decodes, and `max_rows` does not count their anchors."""
        first = {slot: own[0] for slot, own in offers.items() if own}
        return _cut(first, _likeliest_rows(first, max_rows))

    def add_cost(self, drafter: Drafter | None, size: int, seconds: float) -> None:
        """Of this round's longest draft by `drafter`, or with None of its verify pass."""
        return


class MeasuringPlanner(Planner):
    """Takes the drafts that give the most tokens a second, which may be none."""

    def __init__(self) -> None:
        self._regimes: dict[tuple[int, int], dict[Drafter | None, CostCurve]] = {}
        self._curves: dict[Drafter | None, CostCurve] = {}
        self._n_passed_over: Counter[tuple[Slot, Drafter]] = Counter()

    def _enter_regime(self, slots: Collection[Slot]) -> None:
        """Costs are kept apart for each number of slots, and each doubling of the positions that they attend to."""
        depth = (sum(len(slot.consumed) for slot in slots) >> 11).bit_length()
        self._curves = self._regimes.setdefault((len(slots), depth), {})

    def add_cost(self, drafter: Drafter | None, size: int, seconds: float) -> None:
        n_passes = size if drafter and drafter.is_serial else 1
        self._curves.setdefault(drafter, CostCurve()).add(size // n_passes, seconds / n_passes)

    def _seconds(self, n_slots: int, n_rows: int, depths: Mapping[Drafter, int]) -> float:
        if None not in self._curves:
            return 1 + _FIRST_ROW_COST * n_rows
        seconds = verify = self._curves[None].seconds(n_slots + n_rows)
        for drafter, depth in depths.items():
            known, n_passes = self._curves.get(drafter), depth if drafter.is_serial else 1
            seconds += n_passes * (known.seconds(depth // n_passes) if known else _FIRST_DRAFT_COST * verify)
        return seconds

    def _best(self, offers: Mapping[Slot, Offer], n_slots: int, max_rows: int) -> tuple[float, dict[Slot, Offer]]:
        """The best rate, and the offers cut to give it."""
        rows = [row for row in _likeliest_rows(offers, max_rows) if row[0] >= LEAST_ODDS]
        lengths, depths, n_tokens = Counter[Slot](), dict[Drafter, int](), float(n_slots)
        best_rate, n_best = n_tokens / self._seconds(n_slots, 0, {}), 0
        for n_rows, (odds, slot) in enumerate(rows, 1):
            drafter, n_tokens = offers[slot].drafter, n_tokens + odds
            lengths[slot] += 1
            depths[drafter] = max(depths.get(drafter, 0), lengths[slot])
            if (rate := n_tokens / self._seconds(n_slots, n_rows, depths)) > best_rate:
                best_rate, n_best = rate, n_rows
        return best_rate, _cut(offers, rows[:n_best])

    def _is_worth_its_lag(self, slot: Slot, drafter: Drafter) -> bool:
        """A drafter that must first catch up waits until waiting has cost as much as that will."""
        if drafter.lag(slot) <= drafter.max_length + 1 + _LAG_PER_ROUND * self._n_passed_over[slot, drafter]:
            self._n_passed_over[slot, drafter] = 0
            return True
        self._n_passed_over[slot, drafter] += 1
        return False

    def _pick(self, slot: Slot, offers: Sequence[Offer], n_slots: int, max_rows: int) -> Offer | None:
        rated = [(*self._best({slot: offer}, n_slots, max_rows), offer) for offer in offers]
        for _, cut, offer in sorted(rated, key=lambda entry: -entry[0]):
            # A draft pass that one slot cannot pay for may still pay when several share it.
            if (cut or n_slots > 1) and self._is_worth_its_lag(slot, offer.drafter):
                return offer if n_slots > 1 else cut[slot]
        return None

    def plan(self, offers: Mapping[Slot, Sequence[Offer]], max_rows: int) -> dict[Slot, Offer]:
        self._enter_regime(offers)
        picks = {slot: self._pick(slot, own, len(offers), max_rows) for slot, own in offers.items()}
        picked = {slot: offer for slot, offer in picks.items() if offer}
        return self._best(picked, len(offers), max_rows)[1] if len(offers) > 1 else picked
