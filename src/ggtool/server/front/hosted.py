"""Inside a model's process: the plain server's routes and engine, with the front in place of a port."""

import asyncio
import logging
import os
import pickle
import threading
from contextlib import suppress
from dataclasses import replace
from typing import IO

from starlette.types import Message

from ggtool import system
from ggtool.errors import GgtoolError
from ggtool.resolve.auto_recipe import choose_recipe
from ggtool.server.app import create_app
from ggtool.server.front.channel import AskForReport, Channel, Closed, Fatal, Logged, Open, Part, Report, Stop, Taken
from ggtool.server.llama.slots import describe_slots
from ggtool.server.serve import GOODBYE_SECONDS, run_model
from ggtool.server.state import ServerState
from ggtool.server.status import model_entry, model_props

log = logging.getLogger(__name__)


class _LogToFront(logging.Handler):
    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.send(Logged(record.levelno, self.format(record)))


class _Exchange:
    """One request, as an ASGI server shows it to the app."""

    def __init__(self, request: Open, channel: Channel) -> None:
        self._id, self._chunks, self._channel = request.id, request.chunks, channel
        self.is_taken, self._is_closed = asyncio.Event(), asyncio.Event()

    def close(self) -> None:
        self._is_closed.set()
        self.is_taken.set()

    async def receive(self) -> Message:
        if self._chunks:
            await asyncio.sleep(0)  # as a socket would, so that a large body holds up no other reply
        if self._chunks:
            return {"type": "http.request", "body": self._chunks.pop(0), "more_body": bool(self._chunks)}
        await self._is_closed.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message | None) -> None:
        if self._is_closed.is_set():
            return
        self._channel.send(Part(self._id, message))
        if message and message.get("more_body"):
            self.is_taken.clear()
            await self.is_taken.wait()
        elif not message or message["type"] == "http.response.body":
            self.close()


class _Host:
    """The routes run on `thread`, as they would on the HTTP thread."""

    def __init__(self, state: ServerState, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._state, self._app = state, create_app(state, keys=())
        self._exchanges: dict[int, _Exchange] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop = asyncio.new_event_loop()
        self.channel = Channel(
            incoming,
            outgoing,
            receive=lambda message: self._loop.call_soon_threadsafe(self._take, message),
            ended=lambda: os._exit(1),  # the front has died, and a load or a long pass would not notice
        )
        self.thread = threading.Thread(target=self._loop.run_forever, name="routes", daemon=True)
        self.thread.start()
        # Windows ends every process of the console, and need not tell the front first.
        system.on_window_close(lambda: self._loop.call_soon_threadsafe(self._take, Stop()))

    def _take(self, message: object) -> None:
        match message:
            case Open():
                self._exchanges[message.id] = _Exchange(message, self.channel)
                self._tasks.add(task := self._loop.create_task(self._answer(message)))
                task.add_done_callback(self._tasks.remove)
            case Taken() if message.id in self._exchanges:
                self._exchanges[message.id].is_taken.set()
            case Closed() if message.id in self._exchanges:
                self._exchanges[message.id].close()
            case AskForReport():
                self.report()
            case Stop():
                self._state.is_stopping = True
                if model := self._state.model:
                    with suppress(GgtoolError):  # it has stopped already
                        model.engine.call(lambda: None)  # ends its wait for a request

    async def _answer(self, request: Open) -> None:
        exchange = self._exchanges[request.id]
        try:
            await self._app(request.scope, exchange.receive, exchange.send)
        except Exception:
            log.exception("%s failed", request.scope["path"])
        finally:
            await exchange.send(None)
            del self._exchanges[request.id]

    def report(self) -> None:
        if model := self._state.model:
            status = model.engine.status()
            described = model_entry(model, self._state.started), model_props(model), describe_slots(model, status)
            self.channel.send(Report(*described, replace(status, slots=[])))

    async def _finish(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=GOODBYE_SECONDS)
        self.report()

    def close(self) -> None:
        self._state.workers.close()
        asyncio.run_coroutine_threadsafe(self._finish(), self._loop).result()
        self.channel.close()


def host(incoming: IO[bytes], outgoing: IO[bytes]) -> int:
    """Reads a `Launch` and the front's starting time, and serves until it is stopped. Returns the exit code."""
    try:
        launch, started = pickle.load(incoming)
    except EOFError:
        return 1
    system.use_cores(launch.settings.threads)
    state = ServerState(launch.settings, started=started)
    routes = _Host(state, incoming, outgoing)
    logging.getLogger("ggtool").addHandler(_LogToFront(routes.channel))
    logging.getLogger("ggtool").setLevel(logging.INFO)
    try:
        if launch.auto_flags is not None:
            state.settings = choose_recipe(launch.auto_flags)
        state.settings = replace(state.settings, drain_timeout=0)  # the front drains
        run_model(state, routes.thread, routes.report)
    except (GgtoolError, OSError, MemoryError) as error:
        routes.channel.send(Fatal(" ".join(str(error).splitlines()) or "out of memory"))
        return 1
    except Exception:
        log.exception("an internal error")
        return 1
    finally:
        routes.close()
    return 0
