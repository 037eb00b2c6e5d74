"""Measures a model's plain speeds, by which every check sizes its work."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from ggtool.engine.engine import Engine
from ggtool.measure.bench import RandomText

STEP_SECONDS = 5.0  # for one text or reply. An examination has about twenty


@dataclass(frozen=True)
class Pace:
    prompt_token_seconds: float
    reply_token_seconds: float
    n_timed: int  # the tokens of the pass that gave the first
    step_seconds: float

    def n_prompt(self, least: int, most: int, n_steps: float = 1) -> int:
        """Return the tokens that can be read in that many steps, within the bounds."""
        return min(most, max(least, int(n_steps * self.step_seconds / self.prompt_token_seconds)))

    def n_reply(self, least: int, most: int) -> int:
        return min(most, max(least, int(self.step_seconds / self.reply_token_seconds)))

    def affords(self, n_prompt: int, n_steps: float) -> bool:
        return self.n_prompt(0, n_prompt, n_steps) == n_prompt


def _seconds(action: Callable[[int], None], n_tokens: int) -> float:
    start = time.perf_counter()
    action(n_tokens)
    return time.perf_counter() - start


def measure_pace(engine: Engine, step_seconds: float) -> Pace:
    """Time a few tokens, and then as many as that shows there is time for. It overwrites slot 0."""
    window = engine.capacity.n_positions
    engine.backend.reserve_disk(0, min(window, 2 * engine.plan.layout.prefill_rows + 64))
    sequence, n_few = RandomText(engine, min(window, 16384)), min(8, engine.plan.layout.prefill_rows)
    sequence.verify(1)  # touches the weights' and the state's pages
    first = Pace(_seconds(sequence.prefill, n_few) / n_few, _seconds(sequence.verify, 1), n_few, step_seconds)
    reply_seconds = statistics.median(_seconds(sequence.verify, 1) for _ in range(first.n_reply(3, 32)))
    n_prompt, times = first.n_prompt(16, min(window, engine.plan.layout.prefill_rows), n_steps=2), list[float]()
    # A GPU's first pass of a width also prepares its launches.
    while not times or (len(times) < 3 and sum(times) < step_seconds):
        sequence.restart()
        times.append(_seconds(sequence.prefill, n_prompt))
    return Pace(min(times) / n_prompt, reply_seconds, n_prompt, step_seconds)
