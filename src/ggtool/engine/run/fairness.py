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
    jobs = [slot.running for slot in slots]
    if len(jobs) == 1:
        jobs[0].credit = MAX_CREDIT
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
