"""Carries out one POST to a model, from the wait for that model to the last byte of the reply."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ggtool.errors import GgtoolError
from ggtool.resolve.text_model import TextModel
from ggtool.server.apis.bodies import B, parse_body
from ggtool.server.apis.dialects import Dialect
from ggtool.server.apis.errors import StreamedRefusal
from ggtool.server.apis.wire import encode_in_pieces
from ggtool.server.errors import StatusError
from ggtool.server.http.guard import key_owner
from ggtool.server.http.intake import STALL_SECONDS
from ggtool.server.http.preparing import SMALL_BYTES, prepare
from ggtool.server.http.responses import STREAM_HEADERS, log_refusal
from ggtool.server.http.router import Router
from ggtool.server.pool.model import Model
from ggtool.server.pool.process import ModelProcess

T = TypeVar("T")
Handler = Callable[["Exchange"], Awaitable[None]]
_BLOCK_BYTES = 64 << 10  # of a reply. Other requests get the event loop between two blocks


class Exchange(Response):
    """Holds the model for a handler, and writes its reply. A client that leaves cancels the handler."""

    model: Model  # set before the handler runs
    process: ModelProcess  # set once the model is held

    def __init__(self, router: Router, http: Request, handler: Handler, can_stream: bool) -> None:
        self.router, self.http, self.is_stream = router, http, False
        self.dialect: Dialect = http.scope["dialect"]
        self.ping: Callable[[], Iterable[bytes]] = lambda: [self.dialect.keep_alive(self._name_asked_for or "")]
        self.last_events: Callable[[Exception], Iterable[bytes]] = self.dialect.refusal
        self._handler, self._can_stream = handler, can_stream
        self._name_asked_for: str | None = None
        self._block, self._last_sent = bytearray(), time.monotonic()
        self._is_waiting, self._has_started, self._is_writing = True, False, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.router.check_open()
        async with self.router.intake.body_of(self.http) as chunks:
            self._send, self._chunks = send, chunks
            await self._answer_unless_left(receive)

    async def _answer_unless_left(self, receive: Receive) -> None:
        async def disconnected() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        tasks = [asyncio.create_task(self._answer()), asyncio.create_task(disconnected())]
        if self._can_stream and (seconds := self.router.settings.sse_ping_interval) > 0:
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
            self.model = await self.router.named_by(self.http, self._chunks)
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
            if self._is_waiting:
                self._name_asked_for, asks = await self.router.address(self._chunks)
                self.is_stream |= self._is_waiting and (self.dialect.streams_by_default if asks is None else asks)
        while True:
            if self.is_stream and not self._is_writing and time.monotonic() - self._last_sent >= seconds:
                await self.write(self.ping())
            await asyncio.sleep(seconds - (time.monotonic() - self._last_sent) % seconds)

    @asynccontextmanager
    async def holding_model(self) -> AsyncIterator[ModelProcess]:
        """Wait for the model to be loaded, and keep it so."""
        if self.router.pool.state_of(self.model) == "unloaded":
            self.router.check_may_load(self.http)
        with self.router.pool.lease(self.model) as lease:
            self.process = await lease
            self._is_waiting, self.http.scope["label"] = False, self.process.label
            yield self.process

    def body_if_small(self, kind: type[B]) -> B | None:
        """Parse the body before the model is held, if that is sure to be quick."""
        return parse_body(b"".join(self._chunks), kind) if sum(map(len, self._chunks)) <= SMALL_BYTES else None

    async def prepare(self, kind: type[B], work: Callable[[B, TextModel], T]) -> T:
        """Parse the body and run `work` on it."""
        return await prepare(self.process, key_owner(self.http), self._chunks, kind, work)

    def _own_headers(self) -> list[tuple[bytes, bytes]]:
        of_stream = {"content-type": self.dialect.stream_type} | STREAM_HEADERS
        headers = of_stream if self.is_stream else {"content-type": "application/json"}
        return [(name.encode(), value.encode()) for name, value in headers.items()]

    async def _flush(self, is_last: bool) -> None:
        body, self._block = bytes(self._block), bytearray()
        # A client that never read on would keep every other model out.
        async with asyncio.timeout(STALL_SECONDS if self.router.pool.reloads else None):
            if not self._has_started:
                self._has_started, length = True, [(b"content-length", b"%d" % len(body))] * is_last
                headers = self._own_headers() + length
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
