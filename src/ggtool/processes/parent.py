"""The parent process, as a child sees it."""

import _thread
import threading
from collections import deque
from contextlib import suppress
from typing import Any

from ggtool.processes.channel import Channel


class Parent:
    """The child's end of the connection. Any thread may send, and the messages arrive in order."""

    def __init__(self, connection: Channel) -> None:
        self.is_interrupted = False
        self._connection, self._writing = connection, threading.Lock()
        self._outbox: deque[object] = deque()
        self._has_news = threading.Event()
        threading.Thread(target=self._write_batches, name="to-parent", daemon=True).start()

    def receive(self) -> Any:
        """Wait for the parent's next message. Raises EOFError once the parent has died."""
        try:
            return self._connection.recv()
        except OSError:
            raise EOFError from None

    def send(self, *messages: object) -> None:
        """Write whatever is queued, and then `messages`, on the calling thread."""
        with self._writing, suppress(OSError):
            if batch := [*(self._outbox.popleft() for _ in range(len(self._outbox))), *messages]:
                self._connection.send(batch)

    def put_nowait(self, message: object) -> None:
        """Queue a message, which never blocks."""
        self._outbox.append(message)
        if not self._has_news.is_set():
            self._has_news.set()

    def _write_batches(self) -> None:
        while self._has_news.wait():
            self._has_news.clear()
            self.send()

    def interrupt(self) -> None:
        """Raise KeyboardInterrupt on this process's main thread, which Ctrl-C itself does not."""
        self.is_interrupted = True
        _thread.interrupt_main()
