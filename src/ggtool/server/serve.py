"""The server process: HTTP on a second thread, and the engine on the calling one, where signals arrive."""

import ipaddress
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.applications import Starlette

from ggtool.errors import GgtoolError
from ggtool.recipe.schema import Settings
from ggtool.server.app import create_app
from ggtool.workflows.loaded_model import load_model
from ggtool.workflows.model_file import open_model_file

log = logging.getLogger(__name__)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise GgtoolError(f"cannot listen on {host} port {port}: {error}") from None
    # Accepted connections inherit this. Without it each small write waits for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def _http_thread(app: Starlette, listener: socket.socket) -> Iterator[threading.Thread]:
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=2))
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        server.should_exit = True
        thread.join()


def serve(settings: Settings) -> None:
    """Runs until KeyboardInterrupt. The port is taken first, so that a clash shows before a long load."""
    app = create_app()
    with _listen(settings.host, settings.port) as listener, _http_thread(app, listener) as http:
        host, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(host).is_loopback:
            log.warning("anyone who can reach %s can use this server: it has no authentication", host)
        model = app.state.model = load_model(open_model_file(settings), settings)
        farewell = "the server is shutting down"
        try:
            log.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
            while http.is_alive():
                model.engine.step(wait_seconds=0.5)
            raise GgtoolError("the HTTP server stopped")
        except GgtoolError as error:  # such as a lost GPU
            farewell += f": {error}"
            raise
        finally:
            app.state.model = None
            model.engine.abort(farewell)
