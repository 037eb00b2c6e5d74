"""Worker processes for tasks whose cost a client chooses, so that one can be slow or crash alone."""

import logging
import math
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from typing import Any, NamedTuple, TypeVar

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
_BYTES_PER_SECOND = 16 << 20  # of a task's input, which adds to its limits
_KILLED = -9  # the exit code after SIGKILL, which no task brings on itself
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}


class _Task(NamedTuple):
    field: str  # of the request, which is at fault if the task passes a limit
    call: tuple[Callable[..., object], tuple[object, ...]]
    max_seconds: float
    max_bytes: int

    @property
    def memory_limit(self) -> str:
        return f"the limit of {self.max_bytes / (1 << 30):.2g} GiB of memory, or what is free"

    def refusal(self, limit: str) -> RequestError:
        return RequestError(self.field, f"it takes more than {limit}")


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


class Workers:
    """Runs tasks in up to `n_processes` children, each of which starts when it is first needed and then stays.

    A thread talks to each, so that no caller ever waits on a pipe.
    """

    def __init__(self, make_context: Callable[[], object], n_processes: int = 1, label: str = "") -> None:
        """Each process calls `make_context` as it starts, under no limit, and gives the result to every task."""
        self._make_context, self._label = make_context, label
        self._threads = ThreadPoolExecutor(n_processes, "worker")
        self._idle: list[Child] = []  # the one that was used last has the warmest caches
        self._farewell: GgtoolError | None = None

    def submit(self, field: str, work: Callable[..., T], *arguments: object, n_bytes: int = 0) -> Future[T]:
        """Run `work(context, *arguments)`. A task that passes a limit is the fault of the request's `field`.

        The limits grow with `n_bytes`, the size of its input. The future can be cancelled while the task runs, which
        ends the task unless it is brief.
        """
        outcome: Future[T] = Future()
        limits = MAX_SECONDS + n_bytes // _BYTES_PER_SECOND, MAX_MEMORY_BYTES + 2 * n_bytes
        self._threads.submit(self._settle, outcome, _Task(field, (work, arguments), *limits))
        return outcome

    def _settle(self, outcome: Future[Any], task: _Task) -> None:
        with suppress(InvalidStateError):  # it has been cancelled
            try:
                outcome.set_result(self._try_twice(outcome, task))
            except Exception as error:
                outcome.set_exception(copy(self._farewell) if self._farewell else error)

    def _try_twice(self, outcome: Future[Any], task: _Task) -> Any:
        """Run a task. A process may die through no fault of its task, so that gets a second one."""
        for _ in range(2):
            if outcome.cancelled() or self._farewell:
                raise GgtoolError("the task was given up")
            if answers := self._run(child := self._take(), outcome, task):
                if isinstance(answers[0], GgtoolError):
                    raise answers[0]
                return answers[0]
        if child.process.returncode == _KILLED:
            raise GgtoolError("a worker process was killed twice, as happens when the system is out of memory")
        raise task.refusal(f"{task.memory_limit}, or nests past the limit of {STACK_BYTES >> 20} MiB of stack")

    def _take(self) -> Child:
        with suppress(IndexError):
            while (child := self._idle.pop()).process.poll() is not None:
                pass
            return child
        try:
            child = Child(f"{__name__}:run_tasks", self._label, _ONE_THREAD, is_quiet=True)
            child.send(self._make_context)
            while not (self._farewell or child.receive(_WATCH_SECONDS)):
                pass
        except (OSError, EOFError) as error:
            raise GgtoolError(f"a worker process did not start: {error}") from None
        return child

    def _run(self, child: Child, outcome: Future[Any], task: _Task) -> list[Any]:
        """Return the task's one answer, which may be an error, or none if its process has ended without one."""
        answers, n_bytes, seconds_before, passed = [], 0, math.inf, None
        with suppress(EOFError, psutil.Error):
            child.send(task.call)
            while not (self._farewell or passed or (answers := child.receive(_WATCH_SECONDS))):
                seen = psutil.Process(child.process.pid)
                seconds, n_bytes = sum(seen.cpu_times()[:2]), seen.memory_info().rss
                seconds_before = min(seconds_before, seconds)
                if n_bytes > task.max_bytes:
                    passed = task.memory_limit
                elif seconds - seconds_before > task.max_seconds:
                    passed = f"the limit of {task.max_seconds:g} s of processor time"
                elif outcome.cancelled() and seconds > seconds_before:
                    break
        if answers and not self._farewell and n_bytes < task.max_bytes // 2:
            self._idle.append(child)
        else:  # the memory that it keeps would count against the next task
            child.kill()
        return [task.refusal(passed)] if passed else answers

    def close(self, farewell: GgtoolError) -> None:
        """Kill every process. Running and later tasks fail with `farewell`."""
        self._farewell, idle, self._idle = farewell, self._idle, []
        for child in idle:
            child.kill()
