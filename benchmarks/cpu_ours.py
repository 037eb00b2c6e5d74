"""ggtool's side of `cpu.py`: one timing of one file."""

import statistics
from functools import partial
from pathlib import Path

import numpy as np
from cpu_work import SHALLOW_POSITIONS, Timing, Work
from synthetic import seconds

from ggtool.backends import extents
from ggtool.backends.cpu.backend import CpuBackend
from ggtool.engine.engine import Engine
from ggtool.engine.loading import load_engine
from ggtool.engine.request import Request
from ggtool.engine.settings import EngineSettings, Sampling
from ggtool.formats.gguf_read import read_gguf
from ggtool.measure.bench import RandomText
from ggtool.measure.profile import time_by_op
from ggtool.models.batch import Span
from ggtool.models.chooser import Rule


def _repeat_cache(engine: Engine, n_positions: int) -> int:
    """Fill slot 0 with its first rows, over and over. Returns the bytes that they take."""
    n_bytes = 0
    for cache in engine.trunk.memory.caches:
        rows = extents.save(engine.backend.cache_extents(cache, 0, range(SHALLOW_POSITIONS)))
        deep = np.tile(rows, n_positions // SHALLOW_POSITIONS)
        extents.restore(engine.backend.cache_extents(cache, 0, range(n_positions)), deep)
        n_bytes += len(deep)
    return n_bytes


def _step_of_every_slot(engine: Engine, n_slots: int, position: int) -> None:
    engine.trunk.run([Span(slot, position, [slot], 1) for slot in range(n_slots)], [Rule()] * n_slots)


def run(work: Work) -> Timing:
    settings = EngineSettings(
        backend="cpu",
        n_threads=work.n_threads,
        n_ctx=work.n_slots * work.n_positions,
        n_slots=work.n_slots,
        key_type=work.kv_type,
        value_type=work.kv_type,
        spec_type="none",
        min_verify_rows=max(work.widths, default=1),
    )
    engine = load_engine(read_gguf(Path(work.path)), settings)
    assert isinstance(engine.backend, CpuBackend)
    executor, sequence = engine.backend.executor, RandomText(engine, work.n_positions)

    def verify(width: int, n_repeats: int) -> float:
        return statistics.median(seconds(partial(sequence.verify, width)) for _ in range(n_repeats))

    sequence.prefill(2)  # touches the recurrent state's pages
    timing = {}
    for n_tokens in sorted(work.prompts, reverse=True):
        sequence.restart()
        timing[f"prefill {n_tokens}"] = seconds(partial(sequence.prefill, n_tokens))
    if work.depth:
        sequence.prefill(SHALLOW_POSITIONS)
        timing["KV bytes"], sequence.position = _repeat_cache(engine, work.depth), work.depth
    timing["decode"] = verify(1, work.n_steps)
    timing |= {f"verify {width}": verify(width, 3) for width in work.widths}
    if work.depth:
        timing["attention"] = time_by_op(executor, partial(sequence.verify, 1), work.n_steps).ops["Attention"].ms / 1e3
    if work.n_slots > 1:
        steps = [seconds(partial(_step_of_every_slot, engine, work.n_slots, position)) for position in range(4)]
        timing["every slot"] = statistics.median(steps[1:])
        # The whole loop of a request: scheduling, the default sampling, and text.
        events = engine.generate(Request([1, 2], Sampling(ignore_eos=True), max_tokens=work.n_steps + 2))
        next(events)
        served = time_by_op(executor, partial(next, events), work.n_steps)
        timing["share outside native code"] = served.outside_native_ms / served.ms
        timing["bytes a second"] = sum(op.bytes_per_second * op.ms for op in served.ops.values()) / served.ms
        timing["share of the read roof"] = timing["bytes a second"] / served.roof_bytes_per_second
        timing["integer roof"] = served.roof_multiply_adds_per_second
    return timing
