"""The server process: HTTP on a second thread, and the engine on the calling one, where signals arrive."""

import gc
import ipaddress
import logging
import math
import os
import signal
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from ggtool.backends.select import GPU_APIS
from ggtool.engine.engine import Engine
from ggtool.errors import GgtoolError
from ggtool.prepare.loaded_model import LoadedModel, load_model
from ggtool.prepare.model_file import open_model_file
from ggtool.progress import format_gib
from ggtool.recipe.schema import Settings
from ggtool.server.app import create_app
from ggtool.server.bodies import GenerationBody
from ggtool.server.guard import api_keys, hosts_of
from ggtool.server.isolation.workers import SHUTTING_DOWN
from ggtool.server.state import ServerState
from ggtool.text.grammars.matcher import matcher_for

log = logging.getLogger(__name__)


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise GgtoolError(f"cannot listen on {host} port {port}: {error}") from None
    # Accepted connections inherit this. Without it each small write waits for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def http_thread(app: ASGIApp, *listeners: socket.socket, **tls: Any) -> Iterator[threading.Thread]:
    # Clients keep idle connections for 5 s or more, and a request fails if it meets the server's close.
    timeouts: dict[str, Any] = {"timeout_keep_alive": 120, "timeout_graceful_shutdown": 2}
    server = uvicorn.Server(
        uvicorn.Config(app, log_config=None, log_level="warning", lifespan="off", ws="none", **timeouts, **tls)
    )
    thread = threading.Thread(target=server.run, args=(list(listeners),), name="http", daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        server.should_exit = True
        thread.join()


def _tls_files(settings: Settings) -> dict[str, str]:
    if not (settings.ssl_cert_file or settings.ssl_key_file):
        return {}
    certificate = os.path.expanduser(settings.ssl_cert_file or "")  # noqa: PTH111
    key = os.path.expanduser(settings.ssl_key_file or certificate)  # noqa: PTH111
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key)
    except OSError as error:
        raise GgtoolError(
            f"--ssl-cert-file and --ssl-key-file are not a PEM certificate and its key: {error}"
        ) from None
    return {"ssl_certfile": certificate, "ssl_keyfile": key}


def _memory_line(model: LoadedModel) -> str:
    plan = model.engine.plan
    items = ", ".join(f"{item} {format_gib(n_bytes)}" for item, n_bytes in plan.items.items() if n_bytes)
    n_host_bytes = plan.host_bytes if plan.backend in GPU_APIS else 0  # else it is the same memory
    others = (("host memory", n_host_bytes), ("prompt cache up to", plan.cache_bytes), ("disk", plan.disk_bytes))
    total = f"memory: {format_gib(plan.device_bytes)} of {format_gib(plan.budget.device_bytes)} ({items})"
    return total + "".join(f"; {place} {format_gib(n_bytes)}" for place, n_bytes in others if n_bytes)


def _drain_on_sigterm(state: ServerState) -> None:
    def begin(*_: object) -> None:
        state.is_stopping = True
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # a second one does not wait

    signal.signal(signal.SIGTERM, begin)


def _drain(engine: Engine, seconds: float) -> None:
    deadline = time.monotonic() + seconds if seconds >= 0 else math.inf
    if not engine.is_idle:
        log.info("finishing the requests in progress; signal again to stop now")
    while not engine.is_idle and time.monotonic() < deadline:
        engine.step()


def serve(settings: Settings) -> None:
    """Runs until SIGTERM or KeyboardInterrupt. The port is taken first, so that a clash shows before a long load."""
    state, keys = ServerState(settings), api_keys(settings)
    if settings.slot_save_path:
        Path(settings.slot_save_path).expanduser().mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        listeners, tls = (
            [stack.enter_context(listen(host, settings.port)) for host in hosts_of(settings)],
            _tls_files(settings),
        )
        http = stack.enter_context(http_thread(create_app(state, keys), *listeners, **tls))
        stack.callback(state.workers.close)
        addresses = [listener.getsockname()[:2] for listener in listeners]
        for host in (host for host, _ in addresses if not keys and not ipaddress.ip_address(host).is_loopback):
            log.warning("anyone who can reach %s can use this server: it has no authentication; pass --api-key", host)
        model = load_model(open_model_file(settings), settings)
        if grammar := GenerationBody.model_construct().answer_grammar(
            model
        ):  # the server's own, which every request would meet
            matcher_for(model.masks, grammar)
        gc.freeze()  # or each full collection would walk all that has been loaded, with every thread waiting
        state.model = model
        farewell = SHUTTING_DOWN
        try:
            _drain_on_sigterm(state)
            log.info("%s", _memory_line(model))
            for host, port in addresses:
                log.info("listening on http%s://%s:%d", "s" * bool(tls), f"[{host}]" if ":" in host else host, port)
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
