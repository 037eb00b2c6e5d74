"""A child process, as its parent sees it."""

import logging
import os
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Pipe
from typing import Any

from ggtool import system
from ggtool.processes.channel import Channel


class Child:
    """A new Python that runs one function, and a connection to it. One thread may send while another receives.

    The connection has no address that another program could reach, and it ends when either process dies.
    """

    def __init__(self, main: str, label: str = "", env: Mapping[str, str] = {}, is_quiet: bool = False) -> None:
        """Start `main`, a `module:function` that takes a `Parent`. `label` starts each of its lines in the log.

        `env` adds to this process's environment. What the child prints goes to standard error, unless `is_quiet`.
        """
        self._label, log_level = label, logging.getLogger("ggtool").level or logging.INFO
        ours, theirs = Pipe()
        self._connection = Channel(ours)
        with theirs:
            self.process = system.start_python(
                ["-P", "-m", "ggtool.processes.start", main, str(theirs.fileno()), str(log_level)],
                {**os.environ, **env},
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL if is_quiet else None,
                **system.passing_on(theirs.fileno()),
            )

    def send(self, message: object) -> None:
        """Send a message, which waits if the child is not reading. If it has died, `receive` says so."""
        with suppress(OSError):
            self._connection.send(message)

    def receive(self, timeout: float | None = None) -> list[Any]:
        """Return the child's next messages, if any come, and log its records. Raises EOFError once it has exited."""
        try:
            batch = self._connection.recv() if timeout is None or self._connection.poll(timeout) else []
        except OSError:
            raise EOFError("it has exited") from None
        for record in (each for each in batch if isinstance(each, logging.LogRecord)):
            record.msg = self._label + record.msg
            logging.getLogger(record.name).handle(record)
        return [each for each in batch if not isinstance(each, logging.LogRecord)]

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
