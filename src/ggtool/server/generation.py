"""Carries a request to the engine's thread, and its events back to the HTTP client."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import suppress

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse

from ggtool.engine.request import Done, Event, Failed, Progress, Request, Token
from ggtool.errors import GgtoolError
from ggtool.server.bodies import GenerationBody
from ggtool.server.errors import describe
from ggtool.server.state import SHUTTING_DOWN, loaded_model, state_of
from ggtool.server.wire import Json, JsonResponse, encode

log = logging.getLogger(__name__)

Update = Progress | Token | Done
# Waking the HTTP thread takes a core from the model, so a fast stream sends several tokens at a time.
FLUSH_SECONDS = 0.1


class Reply(ABC):
    """One API's view of the events."""

    names_events = False  # each message's `type` is also the name of its server-sent event
    last_line = b""

    def start(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def chunks(self, event: Update) -> Iterable[Json]: ...

    @abstractmethod
    def whole(self, tokens: Sequence[Token], done: Done) -> Json: ...

    def failure(self, error: Exception) -> Json:
        """The last message of a stream that fails."""
        return {"error": describe(error)}

    def lines(self, messages: Iterable[Json]) -> bytes:
        return b"".join(
            (b"event: %s\n" % message["type"].encode() if self.names_events else b"")
            + b"data: %s\n\n" % encode(message)
            for message in messages
        )


class _Generation:
    """Submits at once, so that a refusal comes before any stream. A client that leaves cancels it."""

    def __init__(self, http: HttpRequest, request: Request) -> None:
        self._loop = asyncio.get_running_loop()
        self._events: deque[Event | ClientDisconnect] = deque()
        self._has_ended, self._has_news = asyncio.Event(), asyncio.Event()
        self._wants_news = False
        self._job = loaded_model(http).engine.submit(request, self._emit)
        self._watcher = asyncio.create_task(self._watch(http))

    def _emit(self, event: Event | ClientDisconnect) -> None:
        self._events.append(event)
        is_last = not isinstance(event, Token | Progress)
        if is_last or self._wants_news:
            self._wants_news = False
            with suppress(RuntimeError):  # the loop has closed, and nobody is listening
                self._loop.call_soon_threadsafe(self._wake, is_last)

    def _wake(self, is_last: bool) -> None:
        self._has_news.set()
        if is_last:
            self._has_ended.set()

    async def _watch(self, http: HttpRequest) -> None:
        """ASGI reports a disconnect when the client leaves, and also when the reply is complete."""
        while (await http.receive())["type"] != "http.disconnect":
            pass
        self._job.cancel()
        self._emit(ClientDisconnect())

    def _take(self) -> Update:
        event = self._events.popleft()
        if isinstance(event, ClientDisconnect):
            raise event
        if isinstance(event, Failed):
            log.error("%s", event.error)
            is_shutdown = str(event.error).startswith(SHUTTING_DOWN)
            raise HTTPException(503, str(event.error)) if is_shutdown else event.error
        if isinstance(event, Done):
            log.info("%s", event.timings)
        return event

    async def collect(self) -> tuple[list[Token], Done]:
        await self._has_ended.wait()
        tokens = []
        while not isinstance(event := self._take(), Done):
            if isinstance(event, Token):
                tokens.append(event)
        return tokens, event

    async def _wait_for_news(self, deadline: float | None) -> None:
        self._has_news.clear()
        self._wants_news = True  # before the look at the queue, so that no event can slip between the two
        if not self._events:
            await _wait(self._has_news, deadline)
        self._wants_news = False

    async def stream(self, reply: Reply, ping_seconds: float, adds_timings: bool) -> AsyncIterator[bytes]:
        """A comment fills each silence: a queue, a long prompt, or a call that is held back."""
        yield reply.lines(reply.start())
        last_sent = self._loop.time()
        while True:
            ping_time = last_sent + ping_seconds if ping_seconds > 0 else None
            await self._wait_for_news(ping_time)
            messages: list[Json] = []
            n_events = len(self._events)  # first, so that the timings cover them all
            timings = {"timings": self._job.timings.report()} if adds_timings else {}
            try:
                for _ in range(n_events):
                    event = self._take()
                    messages += (timings | message for message in reply.chunks(event))
                    if isinstance(event, Done):
                        yield reply.lines(messages) + reply.last_line
                        return
            except ClientDisconnect:
                return
            except (GgtoolError, HTTPException) as error:
                yield reply.lines([*messages, reply.failure(error)])
                return
            if messages or (ping_time is not None and self._loop.time() >= ping_time):
                yield reply.lines(messages) or b": keep-alive\n\n"
                last_sent = self._loop.time()
            await _wait(self._has_ended, self._loop.time() + FLUSH_SECONDS)


async def _wait(event: asyncio.Event, deadline: float | None) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout_at(deadline):
            await event.wait()


async def respond(http: HttpRequest, request: Request, reply: Reply, body: GenerationBody) -> Response:
    generation = _Generation(http, request)
    if not body.stream:
        return JsonResponse(await run_in_threadpool(reply.whole, *await generation.collect()))
    lines = generation.stream(reply, state_of(http).settings.sse_ping_interval, bool(body.timings_per_token))
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # the second is for nginx
    return StreamingResponse(lines, media_type="text/event-stream", headers=headers)
