"""Reads a request's body, within limits on its size and on its number of values."""

from starlette.requests import Request

from ggtool.errors import RequestError
from ggtool.server.errors import StatusError

MAX_BODY_BYTES = 32 << 20
MAX_VALUES = 1 << 21
MAX_CONTAINERS = 1 << 18


class _Census:
    """Counts the values of JSON that comes in pieces. Millions would take seconds and gigabytes to parse."""

    def __init__(self) -> None:
        self.n_bytes = self._n_commas = self._n_containers = 0
        self._open_escape = b""
        self._in_string = False

    def add(self, chunk: bytes) -> None:
        self.n_bytes += len(chunk)
        text = (self._open_escape + chunk).replace(b"\\\\", b"")
        self._open_escape = b"\\" * text.endswith(b"\\")
        parts = text.replace(b'\\"', b"").split(b'"')
        outside = b"".join(parts[self._in_string :: 2])
        self._in_string ^= len(parts) % 2 == 0
        self._n_commas += outside.count(b",")
        self._n_containers += outside.count(b"{") + outside.count(b"[")
        if self._n_commas >= MAX_VALUES:
            raise RequestError("body", f"it has more than the limit of {MAX_VALUES} values")
        if self._n_containers > MAX_CONTAINERS:
            raise RequestError("body", f"it has more than the limit of {MAX_CONTAINERS} objects and arrays")


async def read_body(http: Request) -> list[bytes]:
    too_large = StatusError(413, f"body: it is larger than the limit of {MAX_BODY_BYTES >> 20} MiB")
    if int(http.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    chunks, census = [], _Census()
    async for chunk in http.stream():
        chunks.append(chunk)
        census.add(chunk)
        if census.n_bytes > MAX_BODY_BYTES:
            raise too_large
    return chunks
