"""Which models are loaded, and which request is served next.

Requests wait in one queue. A model that needs a place claims the least recently used one, whose model then takes no
request that came after the claim and stops when its replies are done. So no model starves, and each load serves all
that has gathered for it.
"""

import asyncio
import logging
import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from ggtool.engine.request import QueueFullError
from ggtool.errors import GgtoolError
from ggtool.recipe.schema import Settings
from ggtool.server.errors import StatusError, StoppingError
from ggtool.server.pool.model import Model
from ggtool.server.pool.process import ModelProcess
from ggtool.store import holders

log = logging.getLogger(__name__)

Lease = asyncio.Future[ModelProcess]  # a request's hold on a model, which is done once the model can serve it
# The words of the plan, of a driver or of the system, which may also kill a process without any.
_LACK_OF_MEMORY = re.compile("does not fit on|memory|alloc|exit code", re.IGNORECASE)


class LoadError(StatusError):
    def __init__(self, model: Model, problem: str, others: list[str]) -> None:
        is_crowded = others and _LACK_OF_MEMORY.search(problem)
        beside = f" beside {', '.join(others)} (see --models-max)" if is_crowded else ""
        super().__init__(503, f"{model.title} could not be loaded{beside}: {problem}")
        self.problem = problem


class Pool:
    """Starts and stops the models' processes as requests come and go. It belongs to the event loop."""

    def __init__(self, settings: Settings) -> None:
        self.stopping = asyncio.Event()  # once it is set, new requests are refused
        self.reloads = bool(settings.models_dir) or settings.sleep_idle_seconds > 0
        self.failure: str | None = None  # of a model that is never reloaded, which ends the server
        self.address = ""  # the server's, for the record of who holds memory
        self._settings = settings
        self._n_places = settings.models_max if settings.models_max > 0 else math.inf
        self._running: dict[Model, ModelProcess] = {}
        self._leases: dict[Lease, Model] = {}  # in order of arrival. One that is done is being served

    @property
    def is_idle(self) -> bool:
        return not self._leases

    def waiting(self, model: Model) -> list[Lease]:
        return [lease for lease, wanted in self._leases.items() if wanted is model and not lease.done()]

    def _is_busy(self, model: Model) -> bool:
        return any(lease.done() for lease, wanted in self._leases.items() if wanted is model)

    def state_of(self, model: Model) -> str:
        """Return a model's state in llama-server's words. It counts as loaded until its memory is back."""
        if model.is_loaded:
            return "loaded"
        return "loading" if model.process or self.waiting(model) else "sleeping" if model.is_asleep else "unloaded"

    def seconds_until_sleep(self, model: Model) -> float:
        """Return how long a loaded model will stay so, if no request comes after those that it has."""
        process = self._running[model]
        return process.idle_seconds - (0 if self._is_busy(model) else time.perf_counter() - process.last_used)

    def refuse_if_stopping(self) -> None:
        if self.stopping.is_set():
            raise StoppingError()

    def enter(self, model: Model) -> Lease:
        """Queue a request. Its lease gives the model's process, which stays until `leave`."""
        self.refuse_if_stopping()
        if len(self.waiting(model)) >= self._settings.parallel + self._settings.max_queue:
            raise QueueFullError(self._settings.max_queue)
        lease: Lease = asyncio.get_running_loop().create_future()
        self._leases[lease] = model
        self._schedule()
        return lease

    def leave(self, lease: Lease) -> None:
        model = self._leases.pop(lease)
        lease.cancel()
        if not (lease.cancelled() or lease.exception()):
            self._note_use(model, lease.result())
        self._schedule()

    @contextmanager
    def lease(self, model: Model) -> Iterator[Lease]:
        lease = self.enter(model)
        try:
            yield lease
        finally:
            self.leave(lease)

    def _schedule(self) -> None:
        """Admit, stop and start whatever the queue now calls for.

        Claims are worked out anew each time, so one lapses with its request, or moves to a model that falls idle.
        """
        running = self._running
        leaving = {model for model, process in running.items() if process.is_leaving}
        n_free, staying, coming = self._n_places - len(running) + len(leaving), set(), []
        for model in dict.fromkeys(model for lease, model in self._leases.items() if not lease.done()):
            if model in running and model not in leaving:
                staying.add(model)
                for lease in self.waiting(model) if model.is_loaded else ():
                    lease.set_result(running[model])
            elif n_free > 0:
                n_free -= 1
                coming.append(model)
            elif others := [other for other in running if other not in leaving and other not in staying]:
                leaving.add(min(others, key=lambda other: (self._is_busy(other), running[other].last_used)))
                coming.append(model)
        for model in (model for model in leaving if not self._is_busy(model)):
            running[model].stop()
        # One change at a time, since a load plans from the memory that is free.
        is_settled = all(process.is_ready and not process.is_stopping for process in running.values())
        if is_settled and len(running) < self._n_places and (absent := [m for m in coming if m not in running]):
            self._start(absent[0])

    def _refuse(self, model: Model, error: Exception) -> None:
        for lease in self.waiting(model):
            lease.set_exception(error)

    def _start(self, model: Model) -> None:
        if model.name or model.facts:
            log.info("%s %s", "waking" if model.is_asleep else "loading", model.title)
        try:
            launch, label = model.read_launch(), f"{model.name}: " * bool(model.name)
            process = ModelProcess(label, launch, partial(self._note_change, model))
        except (GgtoolError, OSError) as error:
            model.failed_with = 1
            return self._refuse(model, LoadError(model, str(error), []))
        model.process = self._running[model] = process
        model.failed_with = None

    def _note_use(self, model: Model, process: ModelProcess) -> None:
        process.last_used = time.perf_counter()
        if process.idle_seconds < math.inf:
            asyncio.get_running_loop().call_later(process.idle_seconds, self._sleep, model, process.last_used)

    def _sleep(self, model: Model, last_used: float) -> None:
        """Put a model to sleep, unless it has been used since the alarm was set."""
        process = model.process
        if process and process.last_used == last_used and not (process.is_leaving or self._is_busy(model)):
            model.is_asleep = process.is_leaving = True
            self._schedule()

    def _note_change(self, model: Model) -> None:
        process = self._running[model]
        if process.exit_code is None:
            model.is_asleep, model.facts = model.is_asleep and process.is_leaving, process.facts
            self._note_use(model, process)
        else:
            del self._running[model]
            model.forget_process()
            self._note_exit(model, process)
        loaded = [each.facts for each in self._running.values() if each.facts]
        holders.record(self.address, [each.text.alias for each in loaded], sum(each.vram_bytes for each in loaded))
        self._schedule()

    def _note_exit(self, model: Model, process: ModelProcess) -> None:
        if not process.is_stopping:
            model.failed_with = process.exit_code
        if not (process.is_ready or process.is_stopping):
            self._refuse(model, LoadError(model, process.problem, [other.name for other in self._running]))
        elif process.is_ready and (process.exit_code or not process.is_stopping):
            if self.reloads:
                log.error("%s failed: %s", model.title, process.problem)
            else:
                self.failure = f"the model failed: {process.problem}"
                self.stopping.set()
        elif not self.stopping.is_set():
            log.info("%s is %s", model.title, "asleep" if model.is_asleep else "unloaded")

    async def unload(self, model: Model, cuts_replies: bool = False) -> None:
        """Unload a model, by default after the replies that it has begun, and wait for that.

        A server's only model falls asleep instead, so the next request wakes it.
        """
        self._refuse(model, unloaded := StatusError(503, f"{model.title} has been unloaded"))
        model.is_asleep = not self._settings.models_dir
        if process := model.process:
            process.is_leaving = True
            if cuts_replies:
                process.fail_calls(unloaded)
                process.stop()
            self._schedule()
            await process.has_exited.wait()

    async def close(self) -> None:
        """Fail the requests that are left, and wait for every process to exit."""
        self.stopping.set()
        for model in set(self._leases.values()):
            self._refuse(model, StoppingError())
        for process in (processes := list(self._running.values())):
            process.stop()
        for process in processes:
            await process.has_exited.wait()
