"""A model in this process. The server's own adapters read its requests and write its replies, with no HTTP between."""

import json
from collections import deque
from collections.abc import Callable, Collection, Generator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, TypeVar, cast

from ggtool.chat.model import CHAT, Description, Json, Route
from ggtool.engine.job import Job
from ggtool.engine.request import Event, Failed, Scores
from ggtool.errors import RequestError
from ggtool.formats.images import Picture
from ggtool.processes.workers import Workers
from ggtool.resolve.loaded_model import LoadedModel
from ggtool.resolve.text_model import TextModel
from ggtool.server.apis.bodies import B, parse_body
from ggtool.server.apis.llama.completion import CompletionBody, CompletionReply
from ggtool.server.apis.openai.chat import ChatCompletionBody, ChatCompletionReply
from ggtool.server.apis.reply import Reply
from ggtool.server.apis.wire import encode_in_pieces
from ggtool.server.pool.matcher import constrained

T = TypeVar("T")


def _apply(model: TextModel, work: Callable[[B, TextModel], T], body: B) -> T:
    return work(body, model)


class LocalModel:
    """Runs the engine on the thread that waits for a reply.

    As in the server, workers compile and follow grammars, since a bad one can hang or crash its process.
    """

    def __init__(self, model: LoadedModel) -> None:
        self._model, self._engine = model, model.engine
        self._pictures: dict[bytes, Picture] = {}  # of the last request, by file hash. The next turn repeats them
        self._free_workers = [Workers(model.bare().with_tokenizer) for _ in range(model.n_slots)]
        self._first_worker = self._free_workers[-1]  # it also prepares requests, so that one reply starts only one
        n_fast_positions = model.engine.plan.kv_vram_cells // model.n_slots
        self.description = Description(model.alias, model.n_slots, n_fast_positions, bool(model.image_reader))

    def _parse(self, body: Json, kind: type[B]) -> B:
        parsed, reader, pictures = parse_body(json.dumps(body).encode(), kind), self._model.image_reader, {}
        for image in parsed.images():
            if reader and (file := image.take_file()):
                try:
                    image.reading = self._pictures.get(file.sha256) or reader.read("file", file.data)
                    pictures[file.sha256] = replace(image.reading, decoded=None)
                except RequestError as error:
                    image.reading = error.problem
        self._pictures = pictures
        return parsed

    def _prepare(self, body: Json, kind: type[B], work: Callable[[B, TextModel], T]) -> T:
        if (parsed := self._parse(body, kind)).is_costly(self._model):
            return cast(T, self._first_worker.submit("body", _apply, work, parsed).result())
        return work(parsed, self._model)

    def _reply_to(self, route: Route, body: Json) -> Reply:
        if route == CHAT:
            return self._prepare(body, ChatCompletionBody, ChatCompletionReply)
        return self._prepare(body, CompletionBody, CompletionReply)

    def _start(self, reply: Reply, emit: Callable[[Event], None]) -> Job:
        (prepared,) = reply.requests
        return self._engine.submit(constrained(self._model, prepared, self._free_workers), emit)

    def _plain(self, value: object) -> Any:
        """Fill in the parts that the adapters leave until a reply is sent."""
        return json.loads(b"".join(encode_in_pieces(value, self._model.tokenizer)))

    def stream(self, route: Route, body: Json) -> Generator[Json, None, None]:
        reply, events = self._reply_to(route, body | {"stream": True}), deque[Event]()
        job = self._start(reply, events.append)
        try:
            while not reply.is_complete:
                if not events:
                    yield {}
                    self._engine.step()
                elif isinstance(event := events.popleft(), Failed):
                    raise event.error
                else:
                    assert not isinstance(event, Scores)
                    live = {"timings": job.timings.report()} if reply.adds_timings else {}
                    yield from (live | self._plain(chunk) for chunk in reply.take(event))
        finally:
            job.cancel()
            self._engine.flush()

    def count_tokens(self, messages: list[Json]) -> int:
        count = self._prepare({"messages": messages}, ChatCompletionBody, ChatCompletionBody.count_tokens)
        return int(self._plain(count)["input_tokens"])

    def submit(self, body: Json) -> Future[Json]:
        future = Future[Json]()

        def take(event: Event) -> None:
            if isinstance(event, Failed):
                return future.set_exception(event.error)
            assert not isinstance(event, Scores)
            reply.take(event)
            if reply.is_complete:
                future.set_result(self._plain(reply.whole()))

        try:
            self._start(reply := self._reply_to(CHAT, body), take)
        except RequestError as error:
            future.set_exception(error)
        return future

    def wait(self, futures: Collection[Future[Json]]) -> None:
        self._engine.step()
        if self._engine.is_idle:
            self._engine.flush()
