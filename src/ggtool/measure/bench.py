"""Time a model's passes: prefill, one-row decode, verification of a draft, and drafting."""

import statistics
from dataclasses import dataclass, replace
from functools import partial
from timeit import repeat, timeit

import numpy as np

from ggtool.engine.engine import Engine
from ggtool.engine.loading import load_engine
from ggtool.engine.settings import EngineSettings
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf
from ggtool.measure.facts import Facts, run_facts
from ggtool.measure.profile import PassTime, time_pass, with_read_rate
from ggtool.models.batch import Span
from ggtool.models.chooser import Rule

VERIFY_WIDTHS = (2, 3, 4, 8)
PROFILED_WIDTH = 4


@dataclass(frozen=True)
class Report:
    """The result of `ggtool bench`, as medians over the repeats. Every pass includes its logits and a greedy choice."""

    model: str
    backend: str
    depth: int
    prefill_tokens: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    verify_ms: dict[int, float]  # by rows in the pass; 1 is plain decoding
    draft_ms: float | None  # for one token from the MTP head
    facts: Facts
    profile: dict[str, PassTime] | None = None


class RandomText:
    """Feeds random tokens through a trunk, with every draft accepted so that each pass pays for a replay."""

    def __init__(self, engine: Engine, n_positions: int) -> None:
        self.engine = engine
        self._chunk = self.engine.plan.layout.prefill_rows
        self._tokens = np.random.default_rng(0).integers(self.engine.arch.n_vocab, size=n_positions).tolist()
        self.position = self._n_kept = 0

    def restart(self) -> None:
        self.position = self._n_kept = 0

    def _run(self, n_rows: int, n_outputs: int, n_tentative: int) -> None:
        tokens = self._tokens[self.position : self.position + n_rows]
        self.engine.trunk.run(
            [Span(0, self.position, tokens, n_outputs, self._n_kept, n_tentative)], [Rule()] * n_outputs
        )
        self.position += n_rows
        self._n_kept = n_tentative

    def prefill(self, n_tokens: int) -> None:
        for done in range(0, n_tokens, self._chunk):
            self._run(min(self._chunk, n_tokens - done), int(done + self._chunk >= n_tokens), 0)

    def verify(self, width: int) -> None:
        self._run(width, width, width - 1)

    def draft(self) -> None:
        assert self.engine.models.head is not None
        self.engine.models.head.run([Span(0, self.position, self._tokens[:1], n_outputs=1)], [Rule()])


def _positions_needed(n_prompt: int, n_decode: int, depth: int, n_repeats: int) -> int:
    return n_prompt + depth + n_repeats * (n_decode + sum(VERIFY_WIDTHS)) + 2


def time_engine(engine: Engine, n_prompt: int, n_decode: int, depth: int, n_repeats: int) -> Report:
    """Time prefill from position 0, and the rest after `depth` further tokens."""
    sequence = RandomText(engine, _positions_needed(n_prompt, n_decode, depth, n_repeats))
    sequence.verify(1)  # touches the recurrent state's pages
    prefills = []
    for _ in range(n_repeats):
        sequence.restart()
        prefills.append(timeit(partial(sequence.prefill, n_prompt), number=1))
    sequence.prefill(depth)

    passes: dict[int, list[float]] = {width: [] for width in (1, *VERIFY_WIDTHS)}
    for _ in range(n_repeats):
        for width in [1] * n_decode + list(VERIFY_WIDTHS):
            passes[width].append(timeit(partial(sequence.verify, width), number=1))
    drafts = repeat(sequence.draft, number=1, repeat=n_repeats * n_decode) if engine.models.head else []
    file = engine.trunk.recorder.weights.file
    return Report(
        model=str(file.path),
        backend=engine.backend.description,
        depth=depth,
        prefill_tokens=n_prompt,
        prefill_tokens_per_second=n_prompt / statistics.median(prefills),
        decode_tokens_per_second=1 / statistics.median(passes[1]),
        verify_ms={width: 1000 * statistics.median(times) for width, times in passes.items()},
        draft_ms=1000 * statistics.median(drafts) if drafts else None,
        facts=run_facts(file, engine.plan, engine.backend),
    )


def profile_engine(engine: Engine, n_prompt: int, n_decode: int, depth: int, n_repeats: int) -> dict[str, PassTime]:
    """Run the passes of `time_engine` again, with every op timed. On a GPU this unloads the model."""
    backend, sequence = engine.backend, RandomText(engine, _positions_needed(n_prompt, n_decode, depth, n_repeats))
    n_timed = min(n_prompt, engine.plan.layout.prefill_rows) if backend.is_queued else n_prompt  # one pass
    passes = {f"prefill {n_timed}": time_pass(backend, partial(sequence.prefill, n_timed), 1)}
    sequence.prefill(n_prompt - n_timed + depth)
    passes["decode"] = time_pass(backend, partial(sequence.verify, 1), n_repeats * n_decode)
    passes[f"verify {PROFILED_WIDTH} rows"] = time_pass(backend, partial(sequence.verify, PROFILED_WIDTH), n_repeats)
    return with_read_rate(passes, backend)


def bench(
    file: Gguf,
    settings: EngineSettings,
    n_prompt: int,
    n_decode: int,
    depth: int,
    n_repeats: int,
    with_profile: bool = False,
) -> Report:
    if with_profile and settings.backend == "reference":
        raise GgtoolError("--profile times the ops of the cpu, cuda and opencl back ends, not of reference")
    sizes = (n_prompt, n_decode, depth, n_repeats)
    n_ctx = max(settings.n_ctx or 0, _positions_needed(*sizes))
    engine = load_engine(file, replace(settings, n_ctx=n_ctx, n_slots=1, min_verify_rows=max(VERIFY_WIDTHS)))
    return replace(time_engine(engine, *sizes), profile=profile_engine(engine, *sizes) if with_profile else None)
