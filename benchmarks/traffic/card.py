"""A simulated card that computes nothing, takes a set time for each pass, and chooses the tokens of a script.

It reads the reply to the request with seed S from the file S.json of its folder. At the end of each reply it writes
what it has counted to counts.json there.
"""

import json
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggtool.backends import check, ops, select
from ggtool.backends.gpu import tuning
from ggtool.backends.gpu.arguments import Region
from ggtool.backends.gpu.backend import GpuBackend
from ggtool.backends.gpu.device import MAX_QUEUED_UPLOAD, Device, DeviceInfo, Recording, Source, Step, Tiers
from ggtool.backends.gpu.program import GpuProgram
from ggtool.backends.stopwatch import Stopwatch

NARROW_SECONDS, DRAFT_SECONDS, PROMPT_ROW_SECONDS = 3e-3, 0.3e-3, 0.1e-3
ACCEPTANCE = 0.7  # the chance that a drafter with weights gets a token right
_SPIN_SECONDS = 0.3e-3  # a sleep may overrun by about this much


@dataclass(frozen=True)
class _Role:
    """What a program does, as far as the card cares."""

    is_trunk: bool
    is_draft: bool
    n_rows: NDArray[np.int32]
    n_outputs: NDArray[np.int32] | None
    chooser: Any  # the last op that writes tokens into `choices`, if there is one


@cache
def _role_of(program: GpuProgram) -> _Role:
    kinds, products = set(map(type, program.ops)), [op for op in program.ops if isinstance(op, ops.MatMul)]
    return _Role(
        is_trunk=ops.DeltaNet in kinds,
        is_draft=ops.Attention in kinds and ops.DeltaNet not in kinds,
        n_rows=program.ops[0].n_rows.handle.mirror,
        n_outputs=products[-1].n_rows.handle.mirror if products else None,
        chooser=next((op for op in reversed(program.ops) if hasattr(op, "first_choice")), None),
    )


def _draws(op: ops.Choose | ops.Walk) -> list[tuple[int, int]]:
    """Return the seed and the position of each token that the op chooses."""
    rows = op.settings.handle.mirror[: op.n_rows.handle.mirror.item(0)]
    draws = list(zip(rows["seed"].tolist(), rows["position"].tolist(), strict=True))
    if isinstance(op, ops.Choose):
        return draws
    walked: list[tuple[int, int]] = []
    for n_rows in op.spans.handle.mirror["n_rows"][: op.n_spans.handle.mirror.item(0)].tolist():
        seed, position = draws[len(walked)]
        walked += [(seed, position + offset) for offset in range(n_rows - 1)]
    return walked


class _Scripts:
    """The replies, by their requests' seeds. A reply starts at the first position that is chosen under its seed."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._random = folder, random.Random(0)
        self._replies: dict[int, tuple[int, list[int]]] = {}

    def token(self, seed: int, position: int, is_draft: bool) -> tuple[int, bool]:
        """Return the token that is chosen at a position, and whether it ends the reply."""
        if seed == 0:  # a row whose choice nobody will read
            return 0, False
        if seed not in self._replies:
            self._replies[seed] = position, json.loads((self._folder / f"{seed}.json").read_bytes())
        start, reply = self._replies[seed]
        token = reply[min(position - start, len(reply) - 1)]
        if is_draft:
            return token if self._random.random() < ACCEPTANCE else self._random.randrange(256, 4096), False
        return token, position - start == len(reply) - 1


class _QueueClock(Stopwatch):
    def __init__(self, card: "TimedCard") -> None:
        self._card = card

    def start(self) -> None:
        self._started = max(time.perf_counter(), self._card.busy_until)

    def stop(self) -> None:
        self._stopped = max(time.perf_counter(), self._card.busy_until)


class TimedCard(Device):
    """An sm_89 card with room for everything. `pace` scales its times, and 0 makes it instant.

    A round runs from the start of one pass of the trunk to the start of the next. It counts as a decoding round if
    that next pass has no prompt row.
    """

    def __init__(self, folder: Path, pace: float) -> None:
        self.info = DeviceInfo("cuda", "a simulated card", "", 80 << 30, False, 99 << 10, arch=89)
        self.stopwatch, self.busy_until = _QueueClock(self), 0.0
        self._folder, self._pace, self._scripts = folder, pace, _Scripts(folder)
        self._choices: dict[Region, NDArray[Any]] = {}
        self._starting: _Role | None = None  # the program whose first launch is yet to come
        self._is_serving = self._is_drafting = False
        self._round_idle = self._idle_seconds = 0.0
        self._n_rounds = self._n_recordings = 0

    def run(self, program: GpuProgram, launch: Callable[[], None]) -> None:
        self._is_serving, self._starting = True, (role := _role_of(program))
        launch()
        self._launch()  # the card cannot finish a program before the host has launched all of it
        if role.chooser:
            self._choose(role.chooser)

    def _launch(self) -> None:
        now, role, self._starting = time.perf_counter(), self._starting, None
        if now > self.busy_until:
            self._round_idle, self.busy_until = self._round_idle + now - self.busy_until, now
        if role and role.is_trunk:
            assert role.n_outputs is not None
            n_prompt_rows = role.n_rows.item(0) - role.n_outputs.item(0)
            self.busy_until += self._pace * (NARROW_SECONDS + PROMPT_ROW_SECONDS * n_prompt_rows)
            if not n_prompt_rows:
                self._n_rounds, self._idle_seconds = self._n_rounds + 1, self._idle_seconds + self._round_idle
            self._round_idle, self._is_drafting = 0.0, False
        elif role and role.is_draft:
            self.busy_until += self._pace * DRAFT_SECONDS
            self._is_drafting = True

    def _choose(self, op: Any) -> None:
        if (region := op.choices.handle.region) not in self._choices:
            self._choices[region] = np.zeros(op.choices.shape, ops.CHOICE)
        tokens, first = self._choices[region]["token"], op.first_choice.handle.mirror.item(0)
        for row, (seed, position) in enumerate(_draws(op)):
            tokens[first + row], is_last = self._scripts.token(seed, position, self._is_drafting)
            if is_last:
                self._report()

    def _report(self) -> None:
        idle_us = round(1e6 * self._idle_seconds / max(1, self._n_rounds))
        counts = {"recordings": self._n_recordings, "idle_us_per_round": idle_us, "rounds": self._n_rounds}
        (self._folder / "counts.json").write_text(json.dumps(counts))

    def record(self, steps: Sequence[Step]) -> Recording:
        self._n_recordings += self._is_serving
        return Recording(self._launch, lambda: None)

    def bind(self, steps: Sequence[Step]) -> Callable[[], object]:
        return self._launch

    def _wait_until(self, deadline: float) -> None:
        """Sleep with the GIL released, and spin for the last moments so as to return on time."""
        if (seconds := deadline - time.perf_counter() - _SPIN_SECONDS) > 0:
            time.sleep(seconds)
        while time.perf_counter() < deadline:
            pass

    def wait(self) -> None:
        self._wait_until(self.busy_until)

    def is_busy(self) -> bool:
        return time.perf_counter() < self.busy_until

    def upload(self, region: Region, offset: int, data: NDArray[np.uint8]) -> None:
        if len(data) > MAX_QUEUED_UPLOAD:
            self.wait()

    def download_later(self, region: Region, data: NDArray[np.uint8]) -> Callable[[], object]:
        if region in self._choices:
            data[:] = self._choices[region].view(np.uint8)[: len(data)]
        deadline = self.busy_until
        return lambda: self._wait_until(deadline)

    def download(self, region: Region, offset: int, data: NDArray[np.uint8]) -> None:
        self.download_later(region, data)()

    def allocate(self, regions: Sequence[Region], tiers: Sequence[Tiers]) -> None: ...

    def release(self) -> None: ...

    def build(self, sources: Sequence[Source]) -> None: ...

    def close(self) -> None: ...


def install(folder: Path, pace: float) -> None:
    """Make that card this process's CUDA device. It has no weights to load, and no kernels to check or tune."""
    play = GpuBackend._play
    GpuBackend._play = lambda backend, program: backend.device.run(program, lambda: play(backend, program))
    GpuBackend._load_rows = lambda *_: None
    select.open_cuda = lambda *_, **__: TimedCard(folder, pace)
    check.kernel_errors = lambda *_: {}
    tuning.tune = lambda *_: None
