"""The threads that read and write the folder, so that the engine's never does."""

import logging
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from ggtool.errors import GgtoolError
from ggtool.store.prompts import PATIENCE_SECONDS

log = logging.getLogger(__name__)

T = TypeVar("T")
Waiting = Generator[Future[Any], None, T]  # work on the engine's thread, which yields whatever it must wait for

MAX_QUEUED_BYTES = 256 << 20  # the write that passes this is the last, until some are done


class Transfers:
    """A queue of writes, which run in order, and one of reads, which a request is waiting for."""

    def __init__(self) -> None:
        self._reader, self._writer = ThreadPoolExecutor(1, "cache-read"), ThreadPoolExecutor(1, "cache-write")
        self._queued: deque[tuple[Future[None], int]] = deque()
        self._overdue: Future[Any] | None = None
        self._problem = ""  # the last that was logged

    def read(self, action: Callable[[], T]) -> Waiting[T]:
        return self.result(self._reader.submit(action))

    def result(self, future: Future[T]) -> Waiting[T]:
        """Wait for a result. Raises TimeoutError if the disk takes too long, and then at once while it is stuck."""
        start = time.monotonic()
        while not future.done():
            if time.monotonic() - start > PATIENCE_SECONDS:
                self._overdue = future
            if self._overdue and not self._overdue.done():
                raise TimeoutError("the disk does not answer")
            yield future
        return future.result()

    def _attempt(self, action: Callable[[], None]) -> None:
        try:
            action()
        except (OSError, GgtoolError) as error:
            if str(error) != self._problem:
                log.warning("the prompt cache on disk was not updated: %s", error)
            self._problem = str(error)

    def write(self, action: Callable[[], None], n_bytes: int = 0) -> Future[None]:
        """Queue an action that holds `n_bytes` of memory. Its failure is logged."""
        self._queued.append((future := self._writer.submit(self._attempt, action), n_bytes))
        return future

    def erase(self, action: Callable[[], None]) -> Future[None]:
        """Queue an action among the writes. Unlike theirs, its failure is the caller's to report."""
        future = self._writer.submit(action)
        self.write(lambda: None)  # so that a flush waits for it
        return future

    @property
    def has_room(self) -> bool:
        while self._queued and self._queued[0][0].done():
            self._queued.popleft()[0].result()
        return sum(n_bytes for _, n_bytes in self._queued) < MAX_QUEUED_BYTES

    def await_write(self) -> bool:
        """Wait for the oldest write. Return whether there was one, and it ended in time."""
        if not self._queued or not futures.wait([self._queued[0][0]], PATIENCE_SECONDS).done:
            return False
        self._queued.popleft()[0].result()
        return True
