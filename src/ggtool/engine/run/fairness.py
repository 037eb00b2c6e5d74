"""Decides which slots take part in a round, so that a request that is costly on the host slows only itself.

A job pays from its credit for what it does between passes: its rules, its stop strings, and waiting for its
grammar. Each round earns it a share of the time that the passes took. One in debt sits out while others can run.

A pass with a chunk of a prompt takes as long as dozens without. So beside a reply the prompts pay for such a pass,
as much as the same time in other rounds earns back, which leaves the replies half of the time.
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
    prompts = [job for job in jobs if not job.is_decoding] if len(jobs) > 1 else ()
    delays_reply = 0 < len(prompts) < len(jobs) and not all(slot.running.is_decoding for slot in chosen)
    run(chosen)
    pass_seconds = time.perf_counter() - start - (credit - sum(job.credit for job in jobs))
    share = max(0, pass_seconds) / len(jobs)
    for job in prompts if delays_reply else ():
        job.credit -= 0 if job.is_decoding else 2 * share
    for job in jobs:
        job.credit = min(MAX_CREDIT, job.credit + share)
