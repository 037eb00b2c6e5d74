"""Carries a request to the engine's thread, and its events back to the HTTP client."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse

from ggtool.chat.turn import Turn
from ggtool.engine.job import Job
from ggtool.engine.request import Done, Event, Failed, Progress, Request, Token
from ggtool.errors import GgtoolError, RequestError
from ggtool.resolve.loaded_model import LoadedModel
from ggtool.resolve.text_model import TextModel
from ggtool.server.bodies import B
from ggtool.server.errors import log_refusal
from ggtool.server.isolation.intake import prepared
from ggtool.server.isolation.matcher import WorkerMatcher
from ggtool.server.reply import Reply, Update
from ggtool.server.state import loaded_model, state_of
from ggtool.server.wire import KEEP_ALIVE, Json, Late, encode_in_pieces, framed

log = logging.getLogger(__name__)

# Waking the HTTP thread takes a core from the model, so a fast stream sends several tokens at a time.
FLUSH_SECONDS = 0.1
MAX_LOGPROBS = 1 << 24  # in one reply
_SLICE_SECONDS = 0.002
_BLOCK_BYTES = 1 << 18


async def _paced(pieces: Iterable[bytes], model: LoadedModel) -> AsyncIterator[bytes]:
    """Joins the pieces. Making them holds the loop and the GIL, so it takes a sixth of the time that others want."""
    block: list[bytes] = []
    n_bytes, start = 0, time.perf_counter()
    for piece in pieces:
        block.append(piece)
        if (n_bytes := n_bytes + len(piece)) >= _BLOCK_BYTES:
            seconds = time.perf_counter() - start
            yield b"".join(block)
            block, n_bytes, start = [], 0, time.perf_counter() - seconds
        if (seconds := time.perf_counter() - start) > _SLICE_SECONDS:
            await asyncio.sleep(0 if model.engine.is_idle else 5 * min(seconds, FLUSH_SECONDS))
            start = time.perf_counter()
    if n_bytes:
        yield b"".join(block)


async def json_response(model: LoadedModel, value: object) -> Response:
    """One of any size."""
    blocks = _paced(encode_in_pieces(value, model.tokenizer), model)
    if len(first := await anext(blocks)) < _BLOCK_BYTES:
        await anext(blocks, None)
        return Response(first, media_type="application/json")

    async def every_block() -> AsyncIterator[bytes]:
        yield first
        async for block in blocks:
            yield block

    return StreamingResponse(every_block(), media_type="application/json")


async def disconnected(http: HttpRequest) -> None:
    """ASGI reports a disconnect when the client leaves, and also when the reply is complete."""
    while (await http.receive())["type"] != "http.disconnect":
        pass


class _Generation:
    """Submits at once, so that a refusal comes before any stream. A client that leaves cancels it.

    Each further choice is submitted as the last one ends: it finds its prompt cached, and queues like any request.
    """

    def __init__(self, http: HttpRequest, reply: Reply, requests: list[Request]) -> None:
        self._http, self._model, self._reply = http, loaded_model(http), reply
        self._loop = asyncio.get_running_loop()
        self._events: deque[Event | ClientDisconnect] = deque()
        self._has_ended, self._has_news = asyncio.Event(), asyncio.Event()
        self._wants_news = self._has_left = self._has_failed = False
        self._requests, self._n_logprobs = deque(requests), 0
        self._jobs: list[Job] = []
        self._submit()
        self._watcher = asyncio.create_task(self._watch(http))

    def _submit(self) -> None:
        self._jobs.append(self._model.engine.submit(self._requests.popleft(), self._emit))
        if self._has_left:
            self._leave()

    def _leave(self) -> None:
        self._has_left = True
        for job in self._jobs:
            job.cancel()

    def _emit(self, event: Event | ClientDisconnect) -> None:
        if isinstance(event, Token) and event.top:
            self._n_logprobs += len(event.top)
            event = replace(event, top=np.array(event.top))  # type: ignore[arg-type]  # a sixth of the memory
            if self._n_logprobs > MAX_LOGPROBS:
                self._leave()
                event = Failed(RequestError("logprobs", f"the reply has more than the limit of {MAX_LOGPROBS}"))
        self._events.append(event)
        is_last = not isinstance(event, Token | Progress)
        if isinstance(event, Done) and self._requests:
            is_last = False
            try:
                self._submit()
            except GgtoolError as error:
                self._emit(Failed(error))
        if is_last or self._wants_news:
            self._wants_news = False
            with suppress(RuntimeError):  # the loop has closed, and nobody is listening
                self._loop.call_soon_threadsafe(self._wake, is_last)

    def _wake(self, is_last: bool) -> None:
        self._has_news.set()
        if is_last:
            self._has_ended.set()

    async def _watch(self, http: HttpRequest) -> None:
        await disconnected(http)
        self._leave()
        self._emit(ClientDisconnect())

    def _take(self) -> Update:
        event = self._events.popleft()
        if isinstance(event, ClientDisconnect):
            raise event
        if isinstance(event, Failed):
            raise event.error
        if isinstance(event, Done):
            log.info("%s", event.timings)
        return event

    async def whole(self) -> Response:
        def feed() -> Iterator[bytes]:
            while not self._reply.is_complete:
                self._reply.take(self._take())
                yield b""

        await self._has_ended.wait()
        await anext(_paced(feed(), self._model), None)
        return await json_response(self._model, self._reply.whole())

    async def _wait_for_news(self, deadline: float | None) -> None:
        self._has_news.clear()
        self._wants_news = True  # before the look at the queue, so that no event can slip between the two
        if not self._events:
            await _wait(self._has_news, deadline)
        self._wants_news = False

    def _lines(self, messages: Iterable[Json]) -> Iterator[bytes]:
        for message in messages:
            name = message["type"] if self._reply.names_events else None
            yield from framed(encode_in_pieces(message, self._model.tokenizer), name)

    def _news(self) -> Iterator[bytes]:
        reply, n_events = self._reply, len(self._events)  # first, so that the timings cover them all
        timings = {"timings": self._jobs[-1].timings.report()} if reply.adds_timings else {}
        try:
            while (n_events := n_events - 1) >= 0 and not reply.is_complete:
                yield from self._lines(timings | message for message in reply.take(self._take()))
                yield reply.last_line * reply.is_complete
        except ClientDisconnect:
            self._has_failed = True
        except GgtoolError as error:
            self._has_failed = True
            log_refusal(self._http, error)
            yield from self._lines([reply.failure(error)])

    async def stream(self, ping_seconds: float) -> AsyncIterator[bytes]:
        """A ping fills each silence: a queue, a long prompt, or a call that is held back."""
        async for block in _paced(self._lines(self._reply.start()), self._model):
            yield block
        last_sent = self._loop.time()
        while True:
            await self._wait_for_news(last_sent + ping_seconds if ping_seconds > 0 else None)
            async for block in _paced(self._news(), self._model):
                yield block
                last_sent = self._loop.time()
            if self._reply.is_complete or self._has_failed:
                return
            if 0 < ping_seconds <= self._loop.time() - last_sent:
                yield b"".join(self._lines([ping])) if (ping := self._reply.ping()) else KEEP_ALIVE
                last_sent = self._loop.time()
            await _wait(self._has_ended, self._loop.time() + FLUSH_SECONDS)


async def _wait(event: asyncio.Event, deadline: float | None) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout_at(deadline):
            await event.wait()


def _request_of(http: HttpRequest, turn: Turn) -> Request:
    model = loaded_model(http)
    model.engine.check(turn.request)
    if not turn.answer.grammar:
        return turn.constrained(model.masks)
    matcher = WorkerMatcher(state_of(http).workers, model, turn.answer.grammar)
    return replace(turn.constrained(model.masks, matcher), release=matcher.release)


def event_stream(lines: Iterable[bytes] | AsyncIterator[bytes]) -> Response:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # the second is for nginx
    return StreamingResponse(lines, media_type="text/event-stream", headers=headers)


async def generate(http: HttpRequest, kind: type[B], plan: Callable[[B, TextModel], Reply]) -> Response:
    reply = await prepared(http, kind, plan)
    generation = _Generation(http, reply, await run_in_threadpool(lambda: [_request_of(http, t) for t in reply.turns]))
    if reply.is_stream:
        return event_stream(generation.stream(state_of(http).settings.sse_ping_interval))
    return await generation.whole()


async def answer(http: HttpRequest, kind: type[B], work: Callable[[B, TextModel], Late]) -> Response:
    """For a route that needs no engine."""
    value = await prepared(http, kind, work)
    return await json_response(loaded_model(http), value)
