"""Worker processes for tasks whose cost a client chooses, so that one can be slow or crash alone."""

import logging
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil

from ggtool import system
from ggtool.errors import GgtoolError, RequestError
from ggtool.processes.child import Child
from ggtool.processes.parent import Parent

log = logging.getLogger(__name__)

T = TypeVar("T")
MAX_SECONDS = 10.0  # of processor time, so that a busy machine refuses nothing more
MAX_MEMORY_BYTES = 2 << 30
STACK_BYTES = 64 << 20
_WATCH_SECONDS = 0.1
_MEMORY_LIMIT = f"the limit of {MAX_MEMORY_BYTES >> 30} GiB of memory, or what is free"
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}


def _outcome(context: object, work: Callable[..., object], arguments: tuple[object, ...]) -> object:
    try:
        return work(context, *arguments)
    except GgtoolError as error:
        return error
    except (MemoryError, RecursionError):
        raise
    except Exception:  # a panic in a library is no Exception, and ends the process
        log.exception("an internal error")
        return GgtoolError("an internal error; the server's log has the details")


def _work(parent: Parent) -> None:
    context = parent.receive()()
    parent.send(None)
    while True:
        parent.send(_outcome(context, *parent.receive()))


def run_tasks(parent: Parent) -> int:
    """The main function of a worker's process. A grammar can nest deep, so tasks get a thread with a large stack."""
    system.leave_no_core_dump()
    sys.setrecursionlimit(4000)
    threading.stack_size(STACK_BYTES)
    (thread := threading.Thread(target=_work, args=(parent,))).start()
    thread.join()
    return 0


@dataclass
class _Task:
    is_abandoned: bool = False
    memory_bytes: int = 0  # of the process, when it was last looked at
    seconds_before: float | None = None  # that the process had used when the task was first looked at
    passed: str = f"{_MEMORY_LIMIT}, or nests past the limit of {STACK_BYTES >> 20} MiB of stack"


class Worker:
    """A process that runs one task at a time. A thread talks to it, so that no caller ever waits on a pipe."""

    def __init__(self, workers: "Workers") -> None:
        self._workers, self._thread = workers, ThreadPoolExecutor(1, "worker")
        self._child: Child | None = None
        self._latest = _Task()
        self._running: _Task | None = None
        self._lock = threading.Lock()  # a kill must hit the task that it is meant for

    def submit(self, field: str, work: Callable[..., T], *arguments: object) -> Future[T]:
        """Run `work(context, *arguments)`. A task that passes a limit is the fault of the request's `field`."""
        self._latest = _Task()
        return self._thread.submit(self._run, self._latest, field, (work, arguments))

    def abandon(self) -> None:
        self._latest.is_abandoned = True

    def _ask(self, child: Child, message: object) -> list[Any]:
        """Return the child's answer in a list, which is empty if the child has died."""
        if not self._workers.has_closed.is_set():
            child.send(message)
            with suppress(EOFError):
                return child.receive()
        child.kill()
        if self._workers.has_closed.is_set():
            raise GgtoolError(self._workers.farewell)
        return []

    def _start(self) -> Child:
        try:
            self._child = Child(f"{__name__}:run_tasks", self._workers.label, _ONE_THREAD, is_quiet=True)
        except OSError as error:
            raise GgtoolError(f"a worker process did not start: {error}") from None
        if not self._ask(self._child, self._workers.make_context):
            raise GgtoolError(f"a worker process ended as it started, with exit code {self._child.process.returncode}")
        return self._child

    def _run(self, task: _Task, field: str, message: object) -> Any:
        child = self._child if self._child and self._child.process.poll() is None else self._start()
        self._running = task
        try:
            outcomes = self._ask(child, message)
        finally:
            with self._lock:
                self._running = None
        if task.memory_bytes > MAX_MEMORY_BYTES // 2:  # what it keeps would count against the next task
            child.kill()
        if not outcomes:
            raise RequestError(field, f"it takes more than {task.passed}")
        if isinstance(outcomes[0], GgtoolError):
            raise outcomes[0]
        return outcomes[0]

    def watch(self) -> None:
        """Kill the process if its task has passed a limit, or has been abandoned."""
        with self._lock, suppress(psutil.Error):
            if not ((task := self._running) and self._child):
                return
            seen = psutil.Process(self._child.process.pid)
            seconds, task.memory_bytes = sum(seen.cpu_times()[:2]), seen.memory_info().rss
            if task.seconds_before is None:
                task.seconds_before = seconds
            if seconds - task.seconds_before > MAX_SECONDS:
                task.passed = f"the limit of {MAX_SECONDS:g} s of processor time"
            elif task.memory_bytes > MAX_MEMORY_BYTES:
                task.passed = _MEMORY_LIMIT
            elif not (task.is_abandoned and seconds > task.seconds_before):  # a short one is cheaper to finish
                return
            self._child.kill()

    def close(self) -> None:
        if self._child:
            self._child.kill()


class Workers:
    """A pool of workers, each of which starts when it is first needed and then stays."""

    def __init__(self, make_context: Callable[[], object], label: str = "") -> None:
        """Each process calls `make_context` as it starts, under no limit, and gives the result to every task."""
        self.make_context, self.label = make_context, label
        self._all: list[Worker] = []
        self._idle: list[Worker] = []  # the one that was used last has the warmest caches
        self._lock = threading.Lock()
        self.has_closed, self.farewell = threading.Event(), ""

    def take(self) -> Worker:
        with self._lock:
            if self._idle:
                return self._idle.pop()
            if not self._all:
                threading.Thread(target=self._watch, name="watch-workers", daemon=True).start()
            self._all.append(Worker(self))
            return self._all[-1]

    def give_back(self, worker: Worker) -> None:
        worker.abandon()
        self._idle.append(worker)

    def submit(self, field: str, work: Callable[..., T], *arguments: object) -> Future[T]:
        """Run one task on any worker that is free."""
        outcome = (worker := self.take()).submit(field, work, *arguments)
        outcome.add_done_callback(lambda _: self._idle.append(worker))
        return outcome

    def _watch(self) -> None:
        while not self.has_closed.wait(_WATCH_SECONDS):
            for worker in self._all:
                worker.watch()

    def close(self, farewell: str) -> None:
        """Kill every process. Running and later tasks fail with `farewell`."""
        self.farewell = farewell
        self.has_closed.set()
        for worker in self._all:
            worker.close()
        self._all, self._idle = [], []
