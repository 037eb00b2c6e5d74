"""Serves `GET /models/sse`, llama-server's stream of changes to the models and their states."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from ggtool.errors import GgtoolError
from ggtool.server.apis.wire import KEEP_ALIVE, Json, encode, framed
from ggtool.server.http.responses import STREAM_HEADERS
from ggtool.server.http.router import Router
from ggtool.server.pool.model import Model

_POLL_SECONDS = 0.1  # between two looks at the states, which cost nothing
SCAN_SECONDS = 5  # between two readings of the folder


def _state(router: Router, model: Model) -> Json:
    status = router.pool.state_of(model)
    return {"status": status} | ({"exit_code": model.failed_with or 0} if status == "unloaded" else {})


def _event(model: str, kind: str, **fields: object) -> bytes:
    return b"".join(framed([encode({"model": model, "event": kind, **fields})], None))


async def _changes(router: Router, http: Request, states: dict[Model, Json]) -> AsyncIterator[bytes]:
    scanned = time.monotonic()
    yield KEEP_ALIVE
    while not (router.pool.stopping.is_set() or await http.is_disconnected()):
        for model, before in states.items():
            if (state := _state(router, model)) != before:
                states[model] = state
                yield _event(model.facts.text.alias if model.facts else model.name, "model_status", data=state)
        if time.monotonic() - scanned >= SCAN_SECONDS:
            scanned, earlier = time.monotonic(), states
            with suppress(GgtoolError):  # the folder cannot be read just now, or the server is stopping
                states = {model: earlier.get(model) or _state(router, model) for model in router.models()}
            yield KEEP_ALIVE if states.keys() == earlier.keys() else _event("*", "models_reload")
        await asyncio.sleep(_POLL_SECONDS)


async def model_events(router: Router, http: Request) -> Response:
    changes = _changes(router, http, {model: _state(router, model) for model in router.models()})
    return StreamingResponse(changes, media_type="text/event-stream", headers=STREAM_HEADERS)
