"""A real server and engine in this process, whose model writes what a test tells it to."""

import asyncio
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from queue import SimpleQueue
from types import SimpleNamespace
from unittest import mock

from ggtool.processes.child import Child
from ggtool.processes.parent import Parent
from ggtool.recipe.schema import Settings
from ggtool.server.http.router import Router
from ggtool.server.pool import host, process
from ggtool.server.serve import Server, listen
from ggtool.text import image_marks

from .chats import Script
from .files import TRUNK
from .processes import client_for, wait_until


class _End:
    """One end of a connection between two threads. None ends it."""

    def __init__(self, incoming, outgoing):
        self._incoming, self._outgoing = incoming, outgoing

    def send(self, message):
        self._outgoing.put(pickle.dumps(message))

    def recv(self):
        if (data := self._incoming.get()) is None:
            raise EOFError
        return pickle.loads(data)


class ThreadChild(Child):
    """A model's process as a thread, where a test can reach its engine."""

    def __init__(self, main, label):
        down, up = SimpleQueue(), SimpleQueue()
        self._label, self._connection, parent = label, _End(up, down), Parent(_End(down, up))
        outcome = ThreadPoolExecutor(1).submit(host.host_model, parent)
        outcome.add_done_callback(lambda _: (parent.send(), up.put(None)))
        self.process = SimpleNamespace(wait=outcome.result, kill=None)


@contextmanager
def threaded_server(settings, keys=(), port=0, on_load=lambda client, model: None):
    """Yields an HTTP client, which also has the server's `router`, the model's `host`, and the future `outcome`."""

    def load(self, launch, load=host.Host.load):
        load(self, launch)
        client.host = self
        on_load(client, self._model)

    router = Router(settings)
    with listen("127.0.0.1", port) as listener, client_for(listener.getsockname()[1]) as client:
        server, client.router = Server(router, keys, [listener]), router
        with mock.patch.object(process, "Child", ThreadChild), mock.patch.object(host.Host, "load", load):
            client.outcome = ThreadPoolExecutor(1).submit(asyncio.run, server.run())
            wait_until(lambda: server.is_ready or (client.outcome.done() and client.outcome.result()))
        try:
            yield client
        finally:
            with suppress(RuntimeError):  # it has stopped by itself
                server._http.closing.get_loop().call_soon_threadsafe(router.pool.stopping.set)
            client.outcome.exception()


def _follow_script(client, model):
    engine, enqueue, step = model.engine, model.engine.enqueue, model.engine.step

    def enqueue_with_script(request, emit):
        client.request_seen, client.prompt = request, image_marks.decode(model.tokenizer, request.prompt)
        return enqueue(replace(request, constraint=Script(client.script, model.masks, request.constraint)), emit)

    def stand_still():
        for job in engine._rounds.publisher.jobs:
            job.publish()
        time.sleep(0.02)

    engine.enqueue = enqueue_with_script
    engine.step = lambda wait_seconds: stand_still() if client.holds() else step(0.05)
    client.engine, client.holds = engine, lambda: False


@contextmanager
def scripted_server(keys=(), port=0, **settings):
    """Yields an HTTP client. The model writes its `script`, and its `prompt` is the last one that the model read.

    Its `request_seen` is that whole request, and the `engine` stands still for as long as its `holds()` is true.
    """
    defaults = Settings(model=str(TRUNK), backend="cpu", threads=1, spec_type="none", temp=0, drain_timeout=0)
    with threaded_server(replace(defaults, **settings), keys, port, _follow_script) as client:
        yield client
    client.outcome.result()


def hold_after(http, n_tokens):
    """Make a scripted server stand still once a reply has that many tokens."""

    def holds():
        slot = http.engine.status().slots[0]
        return slot.is_processing and slot.n_decoded >= n_tokens

    http.holds = holds


def hold_now(http):
    """Returns once the engine has stopped taking requests."""
    looks = []
    http.holds = lambda: not looks.append(None)
    wait_until(lambda: looks)
