"""Carries a request to the engine's thread, and its events back to the HTTP client."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import StreamingResponse

from ggtool.engine.request import Done, Event, Failed, Request, Token
from ggtool.errors import GgtoolError
from ggtool.server.errors import describe
from ggtool.text.tokenizer import Tokenizer
from ggtool.workflows.loaded_model import LoadedModel

log = logging.getLogger(__name__)

Json = dict[str, Any]
KEEP_ALIVE_SECONDS = 10  # a long prompt takes minutes on a CPU, and clients give up on silence


def loaded_model(http: HttpRequest) -> LoadedModel:
    model: LoadedModel | None = http.app.state.model
    if model is None:
        raise HTTPException(503, "the model is not loaded")
    return model


def logprob_entry(token: Token, tokenizer: Tokenizer) -> Json:
    def entry(token_id: int, logprob: float) -> Json:
        piece = tokenizer.piece(token_id)
        return {"id": token_id, "token": piece.decode(errors="replace"), "bytes": list(piece), "logprob": logprob}

    return entry(token.id, token.logprob) | {"top_logprobs": [entry(*candidate) for candidate in token.top]}


class Generation:
    """Submits at once, so that a refusal comes before any stream. A client that leaves cancels it."""

    def __init__(self, http: HttpRequest, request: Request) -> None:
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Event | ClientDisconnect] = asyncio.Queue()
        self._job = loaded_model(http).engine.submit(request, self._emit)
        self._watcher = asyncio.create_task(self._watch(http))

    def _emit(self, event: Event) -> None:
        with suppress(RuntimeError):  # the loop has closed, and nobody is listening
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def _watch(self, http: HttpRequest) -> None:
        """ASGI reports a disconnect when the client leaves, and also when the reply is complete."""
        while (await http.receive())["type"] != "http.disconnect":
            pass
        self._job.cancel()
        self._events.put_nowait(ClientDisconnect())

    async def _next(self) -> Token | Done:
        event = await self._events.get()
        if isinstance(event, ClientDisconnect):
            raise event
        if isinstance(event, Failed):
            log.error("%s", event.error)
            raise event.error
        if isinstance(event, Done):
            log.info("%s", event.timings)
        assert isinstance(event, Token | Done)
        return event

    async def collect(self) -> tuple[list[Token], Done]:
        tokens = []
        while isinstance(event := await self._next(), Token):
            tokens.append(event)
        return tokens, event

    def stream(
        self, render: Callable[[Token | Done], Iterable[Json]], first: Iterable[Json] = (), last: str = ""
    ) -> StreamingResponse:
        """Server-sent events: `first`, then what `render` makes of each event, then the text `last`."""

        def encode(messages: Iterable[Json]) -> str:
            return "".join(f"data: {json.dumps(message, separators=(',', ':'))}\n\n" for message in messages)

        async def lines() -> AsyncIterator[str]:
            yield encode(first)
            event = None
            while not isinstance(event, Done):
                try:
                    async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                        event = await self._next()
                except TimeoutError:
                    yield ": keep-alive\n\n"
                except ClientDisconnect:
                    return
                except GgtoolError as error:
                    yield encode([{"error": describe(error)}])
                    return
                else:
                    yield encode(render(event))
            yield last

        return StreamingResponse(lines(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
