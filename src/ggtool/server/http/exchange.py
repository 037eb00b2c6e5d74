"""Carries out one POST to a model, from the wait for that model to the last byte of the reply."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ggtool.errors import GgtoolError
from ggtool.resolve.text_model import TextModel
from ggtool.server.apis.bodies import B
from ggtool.server.apis.errors import StreamedRefusal, refusal_events
from ggtool.server.apis.wire import KEEP_ALIVE, encode_in_pieces
from ggtool.server.errors import StatusError
from ggtool.server.http.guard import key_owner
from ggtool.server.http.intake import STALL_SECONDS
from ggtool.server.http.preparing import prepare
from ggtool.server.http.responses import STREAM_HEADERS, log_refusal
from ggtool.server.http.router import Router
from ggtool.server.pool.process import ModelProcess

T = TypeVar("T")
Handler = Callable[["Exchange"], Awaitable[None]]
_BLOCK_BYTES = 64 << 10  # of a reply. Other requests get the event loop between two blocks
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    *((name.encode(), value.encode()) for name, value in STREAM_HEADERS.items()),
]


class Exchange(Response):
    """Holds the model for a handler, and writes its reply. A client that leaves cancels the handler."""

    process: ModelProcess  # set before the handler runs

    def __init__(self, router: Router, http: Request, handler: Handler, can_stream: bool) -> None:
        self.http, self.is_stream = http, False
        self.ping: Callable[[], Iterable[bytes]] = lambda: [KEEP_ALIVE]
        self.last_events: Callable[[Exception], Iterable[bytes]] = partial(refusal_events, http.scope["path"])
        self._router, self._handler, self._can_stream = router, handler, can_stream
        self._block, self._last_sent = bytearray(), time.monotonic()
        self._is_waiting, self._has_started, self._is_writing = True, False, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._router.check_open()
        async with self._router.intake.body_of(self.http) as chunks:
            self._send, self._chunks = send, chunks
            await self._answer_unless_left(receive)

    async def _answer_unless_left(self, receive: Receive) -> None:
        async def disconnected() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        tasks = [asyncio.create_task(self._answer()), asyncio.create_task(disconnected())]
        if self._can_stream and (seconds := self._router.settings.sse_ping_interval) > 0:
            tasks.append(asyncio.create_task(self._fill_silences(seconds)))
        try:
            for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                task.result()
        except TimeoutError:
            log_refusal(self.http, StatusError(408, f"the client took none of its reply for {STALL_SECONDS} s"))
        finally:
            for task in tasks:
                task.cancel()

    async def _answer(self) -> None:
        try:
            model = await self._router.named_by(self.http, self._chunks)
            if self._router.pool.state_of(model) == "unloaded":
                self._router.check_may_load(self.http)
            with self._router.pool.lease(model) as lease:
                self.process = await lease
                self._is_waiting, self.http.scope["label"] = False, self.process.label
                await self._handler(self)
        except GgtoolError as error:
            if not (self._has_started or isinstance(error, StreamedRefusal)):
                raise
            log_refusal(self.http, error)
            self.is_stream = True
            await self.write(self.last_events(error), is_last=True)

    async def _fill_silences(self, seconds: float) -> None:
        """Ping a stream through a queue, a long prompt or a held-back call. One that waits for a load starts early."""
        await asyncio.sleep(seconds)
        with suppress(GgtoolError):  # which the handler will meet too
            if self._is_waiting and (await self._router.address(self._chunks))[1]:
                self.is_stream |= self._is_waiting
        while True:
            if self.is_stream and not self._is_writing and time.monotonic() - self._last_sent >= seconds:
                await self.write(self.ping())
            await asyncio.sleep(seconds - (time.monotonic() - self._last_sent) % seconds)

    async def prepare(self, kind: type[B], work: Callable[[B, TextModel], T]) -> T:
        """Parse the body and run `work` on it."""
        return await prepare(self.process, key_owner(self.http), self._chunks, kind, work)

    async def _flush(self, is_last: bool) -> None:
        body, self._block = bytes(self._block), bytearray()
        # A client that never read on would keep every other model out.
        async with asyncio.timeout(STALL_SECONDS if self._router.pool.reloads else None):
            if not self._has_started:
                self._has_started, length = True, [(b"content-length", b"%d" % len(body))] * is_last
                headers = (_STREAM_HEADERS if self.is_stream else _JSON_HEADERS) + length
                await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})
        self._last_sent = time.monotonic()

    async def write(self, pieces: Iterable[bytes], is_last: bool = False, has_more: bool = False) -> None:
        """Send the pieces. If the caller `has_more` at hand, a part of a block waits for that."""
        self._is_writing = True
        for piece in pieces:
            self._block += piece
            if len(self._block) >= _BLOCK_BYTES:
                await self._flush(is_last=False)
                await asyncio.sleep(0)
        if is_last or not self._has_started or (self._block and not has_more):
            await self._flush(is_last)
        self._is_writing = is_last

    async def write_json(self, value: object) -> None:
        await self.write(encode_in_pieces(value, self.process.text.tokenizer), is_last=True)
