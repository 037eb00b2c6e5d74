"""The choice of draft length, against simulated costs and acceptance."""

import math
import random

import pytest

from ggtool.engine.drafting.acceptance import Acceptance
from ggtool.engine.drafting.base import Drafter
from ggtool.engine.drafting.planner import MeasuringPlanner, Offer, Planner
from ggtool.engine.slot import Slot

VERIFY = {
    "flat": lambda rows: 1 + 0.02 * rows,
    "cpu": lambda rows: max(1 + 0.08 * rows, 0.45 * rows),
    "steps": lambda rows: 1 + 0.9 * ((rows - 1) // 4),
    "linear": lambda rows: rows,
}


class Serial(Drafter):
    is_serial = True
    begin = offer = draft = None
    n_behind = 0

    def lag(self, slot):
        return self.n_behind


def simulate(planner, verify, draft_cost, chance, n_rounds=600, slot=None, seed=0):
    """Tokens for each unit of time. The planner sees noisy times under a load that comes and goes.

    The first time of each width is far too long, as when a GPU records its program.
    """
    rng, slot, drafter, acceptance = random.Random(seed), slot or Slot(0), Serial("serial", 8), Acceptance(8)
    n_tokens, total, seen, load = 0, 0, set(), 0
    for _ in range(n_rounds):
        planned = planner.plan({slot: [Offer(drafter, acceptance.odds())]}, 8)
        length = len(planned[slot].odds) if planned else 0
        n_accepted = next((index for index in range(length) if rng.random() > chance), length)
        acceptance.add(length, n_accepted)
        load = 0.98 * load + rng.gauss(0, 0.03)
        noises = [math.exp(load) * (1 + rng.expovariate(12)) for _ in range(2)]
        if length:
            planner.add_cost(drafter, length, length * draft_cost * noises[0])
        planner.add_cost(None, 1 + length, verify(1 + length) * (noises[1] + 3 * (length not in seen)))
        seen.add(length)
        n_tokens += sum(chance**index for index in range(1 + length))
        total += verify(1 + length) + length * draft_cost
    return n_tokens / total


def best_fixed(verify, draft_cost, chance):
    return max(sum(chance**i for i in range(1 + n)) / (verify(1 + n) + n * draft_cost) for n in range(9))


@pytest.mark.parametrize("machine", VERIFY)
@pytest.mark.parametrize("draft_cost", [0.1, 0.4])
@pytest.mark.parametrize("chance", [0, 0.3, 0.6, 0.9])
def test_measured_lengths_come_within_5_percent_of_the_best_fixed_one(machine, draft_cost, chance):
    case = (VERIFY[machine], draft_cost, chance)
    assert simulate(MeasuringPlanner(), *case) > 0.95 * best_fixed(*case)


def test_costs_at_one_depth_do_not_mislead_at_another():
    planner = MeasuringPlanner()
    for machine, depth in (("linear", 100_000), ("flat", 0), ("linear", 100_000)):
        case = (VERIFY[machine], 0.1, 0.8)
        assert simulate(planner, *case, 150, Slot(0, consumed=[0] * depth)) > 0.92 * best_fixed(*case)


def test_the_least_likely_rows_go_first():
    drafter, slots = Serial("serial", 8), [Slot(index) for index in range(3)]
    odds = ([0.9, 0.8, 0.7, 0.2], [0.5, 0.1], [0.3])
    planned = Planner().plan({slot: [Offer(drafter, own)] for slot, own in zip(slots, odds, strict=True)}, 4)
    assert {slot.index: offer.odds for slot, offer in planned.items()} == {0: [0.9, 0.8, 0.7], 1: [0.5]}


def test_a_weak_copy_does_not_displace_a_good_drafter_unless_that_is_far_behind():
    slot, copy, model = Slot(0), Serial("copy", 32), Serial("model", 8)
    offers = {slot: [Offer(copy, [0.4, 0.1]), Offer(model, [0.8, 0.6])]}
    assert Planner().plan(offers, 32)[slot].drafter is copy
    assert (planner := MeasuringPlanner()).plan(offers, 32)[slot].drafter is model
    model.n_behind = 89
    assert [planner.plan(offers, 32)[slot].drafter for _ in range(11)] == [copy] * 10 + [model]
