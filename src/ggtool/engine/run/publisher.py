"""Decides when the tokens that rounds have taken are turned into text and emitted."""

import time

from ggtool.engine.job import Job


class Publisher:
    """Emits tokens after every round, or with `batch_seconds` after the round that ends nearest to that interval.

    A job emits its first token and its last ones itself, at once.
    """

    def __init__(self) -> None:
        self.batch_seconds = 0.0
        self.jobs: set[Job] = set()  # those that have taken tokens since the last batch
        self._last_round = self._last_batch = 0.0

    def publish_if_due(self) -> None:
        """Call this once in each round."""
        now = time.perf_counter()
        round_seconds, self._last_round = now - self._last_round, now
        if now + round_seconds / 2 >= self._last_batch + self.batch_seconds:
            self._last_batch = now
            while self.jobs:
                self.jobs.pop().publish()
