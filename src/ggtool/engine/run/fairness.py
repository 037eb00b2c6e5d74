"""Decides which slots take part in a round, so that a request that is costly on the host slows only itself.

A job pays from its credit for what it does between passes: its rules, its stop strings, and waiting for its
grammar. Each round earns it a share of the time that the passes took. One in debt sits out while others can run.
"""

import time
from collections.abc import Callable, Sequence

from ggtool.engine.job import MAX_CREDIT
from ggtool.engine.slot import Slot


def take_turn(slots: Sequence[Slot], run: Callable[[Sequence[Slot]], None]) -> None:
    """Run one round, unless every job still waits for its grammar."""
    if len(slots) == 1:
        slots[0].running.credit = MAX_CREDIT
        return run(slots) if slots[0].running.is_ready() else None
    jobs = [slot.running for slot in slots]
    ready = [slot for slot in slots if slot.running.is_ready()]
    chosen = [slot for slot in ready if slot.running.credit > 0]
    if not chosen:  # nobody is being held up, so debts are forgiven
        for job in jobs:
            job.credit = MAX_CREDIT / 10 / len(jobs)
    if not (chosen := chosen or ready):
        return
    start, credit = time.perf_counter(), sum(job.credit for job in jobs)
    run(chosen)
    pass_seconds = time.perf_counter() - start - (credit - sum(job.credit for job in jobs))
    for job in jobs:
        job.credit = min(MAX_CREDIT, job.credit + max(0, pass_seconds) / len(jobs))


class ReplyShare:
    """Leaves running replies half of the time beside other requests' prompts.

    A step that reads a chunk of a prompt, or encodes part of an image, takes as long as dozens that do not.
    """

    def __init__(self) -> None:
        self.prompts_wait_until = 0.0  # by `perf_counter`

    def step(self, slots: Sequence[Slot], run: Callable[[Sequence[Slot]], None]) -> None:
        """Run all the slots, or only those with a reply until they have had as long as the last such step took."""
        replies = [slot for slot in slots if slot.running.is_decoding] if len(slots) > 1 else slots
        if len(replies) in (0, len(slots)):
            run(slots)
        elif (start := time.perf_counter()) < self.prompts_wait_until:
            run(replies)
        else:
            run(slots)
            self.prompts_wait_until = 2 * time.perf_counter() - start
