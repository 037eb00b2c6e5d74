"""Worker processes, which start when they are first needed, and the limits on one task."""

import os
import pickle
import subprocess
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil

from ggtool import system
from ggtool.chat.turn import notice
from ggtool.errors import GgtoolError, RequestError
from ggtool.resolve.text_model import TextModel
from ggtool.server.isolation import child

T = TypeVar("T")
SHUTTING_DOWN = "the server is shutting down"
MAX_SECONDS = 10.0  # of processor time, so that a busy machine refuses nothing more
MAX_MEMORY_BYTES = 2 << 30
_WATCH_SECONDS = 0.1
_MEMORY_LIMIT = f"the limit of {MAX_MEMORY_BYTES >> 30} GiB of memory, or what is free"


def _warm_up(model: TextModel) -> int:
    return len(model.tokenizer)


@dataclass
class _Task:
    is_abandoned: bool = False
    memory_bytes: int = 0  # of the process, when it was last looked at
    seconds_before: float | None = None  # that the process had used when the task was first looked at
    passed: str = f"{_MEMORY_LIMIT}, or nests past the limit of {child.STACK_BYTES >> 20} MiB of stack"


class Worker:
    """One task at a time. A thread talks to the process, so that no caller ever waits on a pipe."""

    def __init__(self, model: TextModel, has_closed: threading.Event) -> None:
        self._model, self._has_closed = model, has_closed
        self._thread = ThreadPoolExecutor(1, "worker")
        self._process: subprocess.Popen[bytes] | None = None
        self._latest: _Task | None = None
        self._running: _Task | None = None
        self._lock = threading.Lock()  # a kill must hit the task that it is meant for

    def submit(self, field: str, work: Callable[..., T], *arguments: object) -> Future[T]:
        """Runs `work(model, *arguments)`. A task that passes a limit is the fault of the request's `field`."""
        self._latest = _Task()
        return self._thread.submit(self._run, self._latest, field, work, arguments)

    def abandon(self) -> None:
        if self._latest:
            self._latest.is_abandoned = True

    def _send(self, message: object) -> None:
        assert self._process and self._process.stdin
        pickle.dump(message, self._process.stdin, pickle.HIGHEST_PROTOCOL)
        self._process.stdin.flush()

    def _ask(self, work: Callable[..., Any], arguments: tuple[object, ...]) -> Any:
        assert self._process and self._process.stdout
        self._send((work, arguments))
        result, error, lines = pickle.load(self._process.stdout)
        for line in lines:
            notice(line)
        if error:
            raise error
        return result

    def _start(self) -> None:
        self._reap()
        try:
            self._process = system.start_python(
                ["-P", "-m", child.__name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"},
            )
            self._send(self._model)
            self._ask(_warm_up, ())
        except (OSError, EOFError) as error:
            self._reap()
            problem = f"a worker process did not start: {error}"
            raise GgtoolError(SHUTTING_DOWN if self._has_closed.is_set() else problem) from None

    def _reap(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:
                process.kill()

    def _run(self, task: _Task, field: str, work: Callable[..., T], arguments: tuple[object, ...]) -> T:
        if self._has_closed.is_set():
            raise GgtoolError(SHUTTING_DOWN)
        if self._process is None or self._process.poll() is not None:
            self._start()
        self._running = task
        try:
            result: T = self._ask(work, arguments)
        except (OSError, EOFError, pickle.UnpicklingError):
            self._reap()
            error = RequestError(field, f"it takes more than {task.passed}")
            raise GgtoolError(SHUTTING_DOWN) if self._has_closed.is_set() else error from None
        finally:
            with self._lock:
                self._running = None
            if task.memory_bytes > MAX_MEMORY_BYTES // 2:  # what it keeps would count against the next task
                self._reap()
        return result

    def watch(self) -> None:
        with self._lock, suppress(psutil.Error):
            if not ((task := self._running) and (process := self._process)):
                return
            seen = psutil.Process(process.pid)
            seconds, task.memory_bytes = sum(seen.cpu_times()[:2]), seen.memory_info().rss
            if task.seconds_before is None:
                task.seconds_before = seconds
            if seconds - task.seconds_before > MAX_SECONDS:
                task.passed = f"the limit of {MAX_SECONDS:g} s of processor time"
            elif task.memory_bytes > MAX_MEMORY_BYTES:
                task.passed = _MEMORY_LIMIT
            elif not (task.is_abandoned and seconds > task.seconds_before):  # a short one is cheaper to finish
                return
            process.kill()
            process.wait()

    def close(self) -> None:
        if process := self._process:
            process.kill()
        self._thread.submit(self._reap)
        self._thread.shutdown()


class Workers:
    def __init__(self) -> None:
        self._all: list[Worker] = []
        self._idle: list[Worker] = []  # the one that was used last has the warmest caches
        self._lock, self._has_closed = threading.Lock(), threading.Event()

    def take(self, model: TextModel) -> Worker:
        with self._lock:
            if self._has_closed.is_set():
                raise GgtoolError(SHUTTING_DOWN)
            if self._idle:
                return self._idle.pop()
            if not self._all:
                threading.Thread(target=self._watch, name="watch-workers", daemon=True).start()
            self._all.append(Worker(model.bare(), self._has_closed))
            return self._all[-1]

    def give_back(self, worker: Worker) -> None:
        worker.abandon()
        with self._lock:
            self._idle.append(worker)

    def _watch(self) -> None:
        while not self._has_closed.wait(_WATCH_SECONDS):
            for worker in self._all:
                worker.watch()

    def close(self) -> None:
        with self._lock:
            self._has_closed.set()
        for worker in self._all:
            worker.close()
