"""One POST to a model, from the wait for that model to the last byte of the reply."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ggtool.errors import GgtoolError, RequestError
from ggtool.resolve.text_model import TextModel
from ggtool.server.apis.bodies import B, parse_and_work, parse_body
from ggtool.server.apis.errors import StreamedRefusal, refusal_events
from ggtool.server.apis.wire import KEEP_ALIVE, encode_in_pieces
from ggtool.server.errors import StatusError
from ggtool.server.http.intake import read_body
from ggtool.server.http.responses import log_refusal
from ggtool.server.http.router import Router
from ggtool.server.pool.model import Model
from ggtool.server.pool.process import ModelProcess

T = TypeVar("T")
Handler = Callable[["Exchange"], Awaitable[None]]
STALL_SECONDS = 60  # for a client to take more of its reply. One that never did would keep every other model out
_SMALL_BYTES = 64 << 10  # a body of this size takes a thread milliseconds, if it has no grammar or image
_BLOCK_BYTES = 64 << 10  # of a reply. Other requests get the event loop between two blocks
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for nginx
]


class Exchange(Response):
    """Holds the model for a handler, and writes its reply. A client that leaves cancels the handler."""

    process: ModelProcess  # set before the handler runs

    def __init__(self, router: Router, http: Request, handler: Handler, can_stream: bool) -> None:
        self.http, self.is_stream = http, False
        self.last_events: Callable[[Exception], Iterable[bytes]] = partial(refusal_events, http.scope["path"])
        self._router, self._handler, self._can_stream = router, handler, can_stream
        self._block, self._has_started = bytearray(), False
        self._loop = asyncio.get_running_loop()
        self._last_sent = self._loop.time()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnected() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        self._router.check_open()
        self._send, self._chunks = send, await read_body(self.http)
        answering, leaving = asyncio.create_task(self._answer()), asyncio.create_task(disconnected())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            if not answering.cancel():
                answering.result()

    async def _answer(self) -> None:
        model = await self._router.named_by(self.http, self._chunks)
        if self._router.pool.state_of(model) == "unloaded":
            self._router.check_may_load(self.http)
        try:
            await self._serve(model)
        except TimeoutError:
            log_refusal(self.http, StatusError(408, f"the client took none of its reply for {STALL_SECONDS} s"))
        except GgtoolError as error:
            if not (self._has_started or isinstance(error, StreamedRefusal)):
                raise
            log_refusal(self.http, error)
            self.is_stream = True
            await self.write(self.last_events(error), is_last=True)

    async def _serve(self, model: Model) -> None:
        """Wait for the model, and run the handler. A stream that waits long starts early, with pings."""
        with self._router.pool.lease(model) as lease:
            while self._can_stream and (deadline := self.next_ping) and not lease.done():
                await asyncio.wait([lease], timeout=deadline - self._loop.time())
                if not (lease.done() or self.is_stream):
                    with suppress(RequestError):  # which the handler will meet too
                        self.is_stream = (await self._router.address(self._chunks))[1]
                    self._can_stream = self.is_stream
                if self.is_stream and not lease.done():
                    await self.write([KEEP_ALIVE])
            self.process = await lease
            self.http.scope["label"] = self.process.label
            await self._handler(self)

    @property
    def next_ping(self) -> float | None:
        """When, by the event loop's clock, a stream will have been silent for too long."""
        seconds = self._router.settings.sse_ping_interval
        return self._last_sent + seconds if seconds > 0 else None

    async def prepare(self, kind: type[B], work: Callable[[B, TextModel], T]) -> T:
        """Parse the body and run `work` on it: on a thread if that is sure to be quick, or else in a worker."""
        model, chunks, self._chunks = self.process.text, self._chunks, []
        if sum(map(len, chunks)) <= _SMALL_BYTES and not (body := parse_body(b"".join(chunks), kind)).is_costly(model):
            return await run_in_threadpool(work, body, model)
        return await self.process.workers.run(parse_and_work, chunks, kind, work)

    async def _flush(self, is_last: bool) -> None:
        body, self._block = bytes(self._block), bytearray()
        async with asyncio.timeout(STALL_SECONDS if self._router.pool.reloads else None):
            if not self._has_started:
                self._has_started, length = True, [(b"content-length", b"%d" % len(body))] * is_last
                headers = (_STREAM_HEADERS if self.is_stream else _JSON_HEADERS) + length
                await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})
        self._last_sent = self._loop.time()

    async def write(self, pieces: Iterable[bytes], is_last: bool = False) -> None:
        for piece in pieces:
            self._block += piece
            if len(self._block) >= _BLOCK_BYTES:
                await self._flush(is_last=False)
                await asyncio.sleep(0)
        if self._block or is_last or not self._has_started:
            await self._flush(is_last)

    async def write_json(self, value: object) -> None:
        await self.write(encode_in_pieces(value, self.process.text.tokenizer), is_last=True)
