"""The server process: HTTP on a second thread, and the engine on the calling one, where signals arrive."""

import asyncio
import gc
import ipaddress
import logging
import math
import signal
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, Protocol

import uvicorn
from starlette.types import ASGIApp

from ggtool import system
from ggtool.backends.select import GPU_APIS
from ggtool.engine.engine import Engine
from ggtool.errors import GgtoolError
from ggtool.progress import format_gib
from ggtool.recipe.schema import Settings
from ggtool.resolve.loaded_model import LoadedModel, load_model
from ggtool.resolve.resolved import resolve
from ggtool.server.app import create_app
from ggtool.server.bodies import GenerationBody
from ggtool.server.guard import api_keys, hosts_of
from ggtool.server.isolation.workers import SHUTTING_DOWN
from ggtool.server.state import ServerState
from ggtool.text.grammars.matcher import matcher_for

log = logging.getLogger(__name__)

GOODBYE_SECONDS = 2  # for the last replies to be written
DRAINING = "finishing the requests in progress; signal again to stop now"


class Stoppable(Protocol):
    is_stopping: bool


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise GgtoolError(f"cannot listen on {host} port {port}: {error}") from None
    # Accepted connections inherit this. Without it each small write waits for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class HttpThread(threading.Thread):
    def __init__(self, app: ASGIApp, listeners: list[socket.socket], tls: dict[str, Any]) -> None:
        super().__init__(name="http", daemon=True)
        # Clients keep idle connections for 5 s or more, and a request fails if it meets the server's close.
        timeouts: dict[str, Any] = {"timeout_keep_alive": 120, "timeout_graceful_shutdown": GOODBYE_SECONDS}
        config = uvicorn.Config(app, log_config=None, log_level="warning", lifespan="off", ws="none", **timeouts, **tls)
        self.server, self._listeners = uvicorn.Server(config), listeners
        self.loop = (config.get_loop_factory() or asyncio.new_event_loop)()
        system.keep_signals_from_event_loops()

    def run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self.server.serve(self._listeners))


@contextmanager
def http_thread(app: ASGIApp, *listeners: socket.socket, **tls: Any) -> Iterator[HttpThread]:
    thread = HttpThread(app, list(listeners), tls)
    thread.start()
    try:
        yield thread
    finally:
        thread.server.should_exit = True
        thread.join()


def _tls_files(settings: Settings) -> dict[str, str]:
    if not (settings.ssl_cert_file or settings.ssl_key_file):
        return {}
    certificate = str(system.expand_home(settings.ssl_cert_file or ""))
    key = str(system.expand_home(settings.ssl_key_file or certificate))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key)
    except OSError as error:
        raise GgtoolError(
            f"--ssl-cert-file and --ssl-key-file are not a PEM certificate and its key: {error}"
        ) from None
    return {"ssl_certfile": certificate, "ssl_keyfile": key}


@contextmanager
def listening(app: ASGIApp, settings: Settings, has_keys: bool) -> Iterator[tuple[HttpThread, Callable[[], None]]]:
    """Yields the thread that serves, and the function that logs the addresses."""
    with ExitStack() as stack:
        listeners = [stack.enter_context(listen(host, settings.port)) for host in hosts_of(settings)]
        addresses, tls = [listener.getsockname()[:2] for listener in listeners], _tls_files(settings)
        for host in (host for host, _ in addresses if not has_keys and not ipaddress.ip_address(host).is_loopback):
            log.warning("anyone who can reach %s can use this server: it has no authentication; pass --api-key", host)

        def announce() -> None:
            for host, port in addresses:
                log.info("listening on http%s://%s:%d", "s" * bool(tls), f"[{host}]" if ":" in host else host, port)

        yield stack.enter_context(http_thread(app, *listeners, **tls)), announce


def _memory_line(model: LoadedModel) -> str:
    plan = model.engine.plan
    items = ", ".join(f"{item} {format_gib(n_bytes)}" for item, n_bytes in plan.items.items() if n_bytes)
    n_host_bytes = plan.host_bytes if plan.backend in GPU_APIS else 0  # else it is the same memory
    others = (("host memory", n_host_bytes), ("prompt cache up to", plan.cache_bytes), ("disk", plan.disk_bytes))
    total = f"memory: {format_gib(plan.device_bytes)} of {format_gib(plan.budget.device_bytes)} ({items})"
    return total + "".join(f"; {place} {format_gib(n_bytes)}" for place, n_bytes in others if n_bytes)


def drain_on_sigterm(state: Stoppable) -> None:
    def begin(*_: object) -> None:
        state.is_stopping = True
        system.on_stop_request(signal.default_int_handler)  # a second one does not wait

    system.on_stop_request(begin)


def _drain(engine: Engine, seconds: float) -> None:
    deadline = time.monotonic() + seconds if seconds >= 0 else math.inf
    if seconds and not engine.is_idle:
        log.info(DRAINING)
    while not engine.is_idle and time.monotonic() < deadline:
        engine.step()


def run_model(state: ServerState, http: threading.Thread, on_ready: Callable[[], None]) -> None:
    """Loads the model, and runs its engine until `state.is_stopping`. `http` is the thread of its routes."""
    settings = state.settings
    if settings.slot_save_path:
        system.expand_home(settings.slot_save_path).mkdir(parents=True, exist_ok=True)
    model = load_model(resolve(settings))
    if grammar := GenerationBody.model_construct().answer_grammar(model):
        matcher_for(model.masks, grammar)  # the server's own, which every request would meet
    gc.freeze()  # or each full collection would walk all that has been loaded, with every thread waiting
    state.model = model
    farewell = SHUTTING_DOWN
    try:
        log.info("%s", _memory_line(model))
        on_ready()
        while not state.is_stopping:
            if not http.is_alive():
                raise GgtoolError("the HTTP server stopped")
            model.engine.step(wait_seconds=0.2)
        _drain(model.engine, settings.drain_timeout)
    except GgtoolError as error:  # such as a lost GPU
        farewell += f": {error}"
        raise
    finally:
        state.is_stopping = True
        model.engine.abort(farewell)
        model.engine.flush()


def serve(settings: Settings) -> None:
    """Runs until SIGTERM or KeyboardInterrupt. The port is taken first, so that a clash shows before a long load."""
    state, keys = ServerState(settings), api_keys(settings)
    with listening(create_app(state, keys), settings, has_keys=bool(keys)) as (http, announce), closing(state.workers):

        def on_ready() -> None:
            drain_on_sigterm(state)
            announce()

        run_model(state, http, on_ready)
