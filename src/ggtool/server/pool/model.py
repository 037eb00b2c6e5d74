"""What the server knows of a model, from one of its processes to the next."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from operator import add

import psutil

from ggtool.engine.status import RoundCounts, Status
from ggtool.errors import GgtoolError
from ggtool.recipe.schema import Settings
from ggtool.server.pool.description import Description
from ggtool.server.pool.process import AT_REST, ModelProcess
from ggtool.server.pool.protocol import Facts, Launch


def _continued(earlier: Status, later: Status) -> Status:
    """Add up the counters of both, and keep the slots and gauges of the later."""
    a, b = earlier.rounds, later.rounds
    accepted = list(map(add, a.n_accepted_at, b.n_accepted_at))
    rounds = RoundCounts(a.n_busy_slots + b.n_busy_slots, max(a.longest, b.longest), a.n_drafts + b.n_drafts, accepted)
    totals, n_passes = earlier.totals + later.totals, earlier.n_passes + later.n_passes
    return Status(later.slots, totals, n_passes, later.n_processing, later.n_waiting, rounds)


@dataclass(frozen=True)
class Preview:
    """What a listing says of a folder's model that has yet to load."""

    source: str = "models_dir"  # in llama-server's words, where a recipe that names a model is a `preset`
    settings: Settings | None = None  # None if there is a `problem`
    stamp: tuple[int, int] | None = None  # the size and time of its file, once that is on this machine
    problem: str = ""

    @property
    def reads_images(self) -> bool:
        return bool(self.settings and (self.settings.mmproj or self.settings.vision))


@dataclass(eq=False)
class Model:
    name: str  # empty for a server's only model
    read_launch: Callable[[], Launch]  # anew for each load
    process: ModelProcess | None = None
    facts: Facts | None = None  # of its latest load
    described: tuple[Preview, Description] | None = None  # from its header, for as long as the preview holds
    is_asleep: bool = False
    failed_with: int | None = None  # an exit code, until the next load
    _earlier: Status = AT_REST  # the totals of the processes that have exited

    @property
    def title(self) -> str:
        return self.name or "the model"

    @property
    def is_loaded(self) -> bool:
        return bool(self.process and self.process.is_ready)

    def resident_bytes(self) -> int:
        """Measure the host memory that its process holds now."""
        with suppress(psutil.Error):  # it has exited meanwhile
            if self.process and self.process.facts:
                return int(psutil.Process(self.process.facts.pid).memory_info().rss)
        return 0

    async def status(self) -> Status:
        """Return the engine's status, with counters that cover every load. It has no slots unless it is loaded."""
        if (process := self.process) and process.is_ready:
            with suppress(GgtoolError):  # it has exited meanwhile
                process.status = await process.ask("status")
        return _continued(self._earlier, self.process.status if self.process else AT_REST)

    def forget_process(self) -> None:
        assert self.process
        self._earlier = _continued(self._earlier, self.process.status)
        self.process = None
