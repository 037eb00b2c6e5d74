"""From a request's bytes to what its route needs. The event loop only counts them."""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest

from ggtool.errors import RequestError
from ggtool.resolve.text_model import TextModel
from ggtool.server.bodies import B, parse_body
from ggtool.server.state import loaded_model, state_of

T = TypeVar("T")
MAX_BODY_BYTES = 32 << 20
MAX_VALUES = 1 << 21
MAX_CONTAINERS = 1 << 18
_BRIEF_SECONDS = 0.001
_SMALL_BYTES = 64 << 10  # a body of this size takes a thread milliseconds, if it has no grammar


class _Census:
    """Of a JSON text that comes in pieces. Millions of small values would take seconds and gigabytes to parse."""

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


async def read_body(http: HttpRequest) -> list[bytes]:
    too_large = HTTPException(413, f"body: it is larger than the limit of {MAX_BODY_BYTES >> 20} MiB")
    if int(http.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    chunks, census = [], _Census()
    async for chunk in http.stream():
        chunks.append(chunk)
        start = time.thread_time()
        census.add(chunk)
        if (seconds := time.thread_time() - start) > _BRIEF_SECONDS:  # it held the GIL, which the engine needs too
            await asyncio.sleep(2 * seconds)
        if census.n_bytes > MAX_BODY_BYTES:
            raise too_large
    return chunks


def _parse_and_work(model: TextModel, chunks: list[bytes], kind: type[B], work: Callable[[B, TextModel], T]) -> T:
    return work(parse_body(b"".join(chunks), kind), model)


async def prepared(http: HttpRequest, kind: type[B], work: Callable[[B, TextModel], T]) -> T:
    """`work` of the body. It and its result must be such as pickle can send."""
    model, state, chunks = loaded_model(http), state_of(http), await read_body(http)
    if sum(map(len, chunks)) <= _SMALL_BYTES and not (body := parse_body(b"".join(chunks), kind)).has_grammar(model):
        return await run_in_threadpool(work, body, model)
    async with state.preparing:
        worker = state.workers.take(model)
        try:
            return await asyncio.wrap_future(worker.submit("body", _parse_and_work, chunks, kind, work))
        finally:
            state.workers.give_back(worker)
