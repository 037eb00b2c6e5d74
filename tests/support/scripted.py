"""A real server and engine in this process, whose model writes what a test tells it to."""

import threading
import time
from contextlib import contextmanager
from dataclasses import replace

from ggtool.recipe.schema import Settings
from ggtool.resolve.loaded_model import load_model
from ggtool.resolve.resolved import resolve
from ggtool.server.app import create_app
from ggtool.server.serve import http_thread, listen
from ggtool.server.state import ServerState
from ggtool.text import image_marks

from .chats import Script
from .files import TRUNK
from .processes import client_for


@contextmanager
def scripted_server(keys=(), port=0, **settings):
    """Yields an HTTP client. The model writes its `script`, and its `prompt` is the last one that the model read.

    Its `request_seen` is that whole request, and the `engine` stands still for as long as its `holds()` is true.
    """
    state = ServerState(replace(Settings(backend="cpu", threads=1, spec_type="none", temp=0), **settings))
    model = state.model = load_model(resolve(replace(state.settings, model=str(TRUNK))))
    submit = model.engine.submit

    def submit_with_script(request, emit):
        client.request_seen, client.prompt = request, image_marks.decode(model.tokenizer, request.prompt)
        return submit(replace(request, constraint=Script(client.script, model.masks, request.constraint)), emit)

    def run_engine():
        while not state.is_stopping:
            if client.holds():
                time.sleep(0.02)
            else:
                model.engine.step(wait_seconds=0.05)

    model.engine.submit = submit_with_script
    engine = threading.Thread(target=run_engine)
    with (
        listen("127.0.0.1", port) as listener,
        http_thread(create_app(state, keys), listener),
        client_for(listener.getsockname()[1]) as client,
    ):
        client.engine, client.holds = model.engine, lambda: False
        engine.start()
        try:
            yield client
        finally:
            state.is_stopping = True
            engine.join()
            state.workers.close()
