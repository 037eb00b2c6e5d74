"""The routes of Ollama's API. Only a request for a reply, or an empty one, loads or wakes a model."""

import asyncio
import time
from contextlib import suppress

from starlette.requests import Request
from starlette.responses import Response

from ggtool.errors import GgtoolError
from ggtool.server.apis.bodies import Body, parse_body
from ggtool.server.apis.ollama import models
from ggtool.server.apis.ollama.lines import ending, line
from ggtool.server.apis.ollama.reply import OllamaReply
from ggtool.server.apis.ollama.request import OllamaBody
from ggtool.server.apis.wire import Json, encode
from ggtool.server.http.exchange import Exchange
from ggtool.server.http.generation import send_reply
from ggtool.server.http.intake import read_body
from ggtool.server.http.responses import JsonResponse
from ggtool.server.http.router import Router
from ggtool.server.pool.description import Description
from ggtool.server.pool.model import Model
from ggtool.server.pool.process import ModelProcess

_MAX_SHOW_BYTES = 64 << 10


class _ShowBody(Body):
    model: str | None = None
    name: str | None = None  # the older spelling, beside which Ollama's own client sends an empty `model`


def _name_of(model: Model) -> str:
    return model.facts.text.alias.split(",")[0] if model.facts and not model.name else model.name


def _keep_alive(process: ModelProcess, seconds: float | None) -> None:
    """As in Ollama, the time holds for later requests too, until one gives another or the model is loaded again."""
    if seconds is not None:
        process.idle_seconds = seconds


async def _load_or_unload(body: OllamaBody, exchange: Exchange) -> None:
    if is_unloading := body.idle_seconds == 0:
        await exchange.router.pool.unload(exchange.model)
    else:
        async with exchange.holding_model() as process:
            _keep_alive(process, body.idle_seconds)
    message = line(body.model or _name_of(exchange.model), body.is_chat) | ending("unload" if is_unloading else "load")
    await exchange.write([encode(message), b"\n"], is_last=True)


async def generate(kind: type[OllamaBody], exchange: Exchange) -> None:
    arrived_at = time.perf_counter()
    if (body := exchange.body_if_small(kind)) and body.is_empty:
        return await _load_or_unload(body, exchange)
    async with exchange.holding_model() as process:
        loaded_at, reply = time.perf_counter(), await exchange.prepare(kind, OllamaReply)
        reply.arrived_at, reply.loaded_at = arrived_at, loaded_at
        _keep_alive(process, reply.idle_seconds)
        await send_reply(reply, exchange)


async def version(router: Router, http: Request) -> Response:
    router.check_open()
    return JsonResponse(models.VERSION)


async def tags(router: Router, http: Request) -> Response:
    """List every model. One that is not downloaded, or cannot be read, has no details."""
    previews = await router.previews()

    async def entry(model: Model) -> Json:
        description = Description()
        with suppress(GgtoolError):  # which `show` and a load report
            if (preview := previews.get(model.name)) is None or preview.stamp or model.process:
                description = await router.describe(model, preview)
        return models.listed(_name_of(model), description)

    return JsonResponse({"models": await asyncio.gather(*map(entry, router.models()))})


async def show(router: Router, http: Request) -> Response:
    body = parse_body(b"".join(await read_body(http, _MAX_SHOW_BYTES)), _ShowBody)
    model = router.find(body.model or body.name)
    description = await router.describe(model, (await router.previews()).get(model.name))
    return JsonResponse(models.shown(_name_of(model), description))


async def running(router: Router, http: Request) -> Response:
    entries = [
        models.running(_name_of(model), model.facts, router.pool.seconds_until_sleep(model))
        for model in router.models()
        if model.is_loaded and model.facts
    ]
    return JsonResponse({"models": entries})
