"""The handlers of POST routes: they carry a request to its model's process, and the events back to the client."""

import logging
from collections.abc import Callable, Iterable, Iterator

from ggtool.engine.request import Done
from ggtool.errors import GgtoolError
from ggtool.resolve.text_model import TextModel
from ggtool.server.apis.bodies import B
from ggtool.server.apis.llama.slots import RESULT_KEYS, FileBody, slot_action, slot_path
from ggtool.server.apis.reply import Reply
from ggtool.server.apis.wire import Json, Late, encode_in_pieces
from ggtool.server.http.exchange import Exchange
from ggtool.server.http.guard import key_owner
from ggtool.server.pool.process import next_answer

log = logging.getLogger(__name__)


async def send_reply(reply: Reply, exchange: Exchange) -> None:
    """Have the model, which the caller holds, write a prepared reply."""

    def lines(messages: Iterable[Json]) -> Iterator[bytes]:
        for message in messages:
            yield from exchange.dialect.frame(encode_in_pieces(message, process.text.tokenizer), message.get("type"))

    process, keep_alive = exchange.process, exchange.ping
    async with process.calling("generate", reply.requests, key_owner(exchange.http)) as answers:
        await next_answer(answers)  # so that a refusal comes before any stream
        if reply.is_stream:
            exchange.is_stream, exchange.last_events = True, lambda error: lines([reply.failure(error)])
            exchange.ping = lambda: lines([ping]) if (ping := reply.ping()) else keep_alive()
            await exchange.write(lines(reply.start()))
        while not reply.is_complete:
            event, timings = await next_answer(answers)
            if isinstance(event, Done):
                log.info("%s%s", process.label, event.timings)
            messages, live = reply.take(event), {"timings": timings.report()} if reply.adds_timings else {}
            if reply.is_stream:
                await exchange.write(lines(live | message for message in messages), has_more=not answers.empty())
    await (exchange.write([reply.last_line], is_last=True) if reply.is_stream else exchange.write_json(reply.whole()))


async def generate(kind: type[B], make_reply: Callable[[B, TextModel], Reply], exchange: Exchange) -> None:
    async with exchange.holding_model():
        await send_reply(await exchange.prepare(kind, make_reply), exchange)


async def answer(kind: type[B], work: Callable[[B, TextModel], Late], exchange: Exchange) -> None:
    """Answer a route that needs no engine."""
    async with exchange.holding_model():
        await exchange.write_json(await exchange.prepare(kind, work))


async def act_on_slot(exchange: Exchange) -> None:
    http = exchange.http
    async with exchange.holding_model() as process:
        slot, action = slot_action(process.text.settings, http.path_params["slot"], http.query_params.get("action"))
        if action == "erase":
            try:
                n_erased = await process.ask("erase_slot", slot)
            except OSError as error:
                raise GgtoolError(f"the slot's conversations are still on disk: {error}") from None
            return await exchange.write_json({"id_slot": slot, "n_erased": n_erased})
        name = await exchange.prepare(FileBody, FileBody.name)
        path = slot_path(process.text.settings, name)
        try:
            counts = await process.ask("act_on_slot", action, slot, path, key_owner(http))
        except OSError as error:
            raise GgtoolError(f"{path}: {error.strerror}") from None
        results = dict(zip(RESULT_KEYS[action], counts, strict=True))
        await exchange.write_json({"id_slot": slot, "filename": name} | results)
