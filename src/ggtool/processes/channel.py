"""Carries Python objects over a connection between two processes."""

import io
import pickle
from multiprocessing.connection import Connection
from typing import Any


class Channel:
    """Pickles straight into the connection, 64 kB at a time, and unpickles straight out of it.

    A message of a gigabyte is then never copied whole, which would double its memory and hold the GIL for a second.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection, self._piece = connection, io.BytesIO()
        self.poll, self.write = connection.poll, connection.send_bytes

    def send(self, message: object) -> None:
        pickle.dump(message, self, protocol=4)  # the next one would pass arrays to `write` as they are

    def recv(self) -> Any:
        """Wait for the next message. Raises EOFError once the other end has closed."""
        return pickle.load(self)

    def read(self, n_bytes: int) -> bytes:
        """Read for `pickle`, which never asks for more than is left of one `write`."""
        if n_bytes and not (data := self._piece.read(n_bytes)):
            self._piece = io.BytesIO(self._connection.recv_bytes())
            data = self._piece.read(n_bytes)
        return data if n_bytes else b""

    def readline(self) -> bytes:
        """Read a line for `pickle`, which demands the method but has no use for it in this protocol."""
        return self._piece.readline()
