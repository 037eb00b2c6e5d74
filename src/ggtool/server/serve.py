"""Runs the server from start to stop: the port, the first load, signals and the drain."""

import asyncio
import ipaddress
import logging
import signal
import socket
import ssl
from collections.abc import Collection
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

import uvicorn

from ggtool import system
from ggtool.errors import GgtoolError
from ggtool.recipe.schema import Settings
from ggtool.server.errors import StoppingError
from ggtool.server.http.app import create_app
from ggtool.server.http.guard import api_keys, hosts_of
from ggtool.server.http.router import Router
from ggtool.server.pool.pool import LoadError

log = logging.getLogger(__name__)

GOODBYE_SECONDS = 2  # for the last replies to be written
DRAINING = "finishing the requests in progress; signal again to stop now"


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise GgtoolError(f"cannot listen on {host} port {port}: {error}") from None
    # Accepted connections inherit this. Without it each small write waits for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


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


class _Http(uvicorn.Server):
    capture_signals = nullcontext  # type: ignore[assignment]  # it would close the port, where a drain answers 503
    closing: asyncio.Future[None]

    async def main_loop(self) -> None:
        """Renew the Date header each second. uvicorn's own loop wakes ten times as often, on the model's cores."""
        while not (self.closing.done() or await self.on_tick(0)):
            await asyncio.wait([self.closing], timeout=1)


class Server:
    """Serves `router` on sockets that are already listening."""

    def __init__(self, router: Router, keys: list[str], listeners: list[socket.socket]) -> None:
        self.is_ready, self._router, self._listeners = False, router, listeners
        # Clients keep idle connections for 5 s or more, and a request fails if it meets the server's close.
        options: dict[str, Any] = {"timeout_keep_alive": 120, "timeout_graceful_shutdown": GOODBYE_SECONDS}
        options |= {"log_config": None, "log_level": "warning", "lifespan": "off", "ws": "none"}
        options |= _tls_files(router.settings)
        self._http = _Http(uvicorn.Config(create_app(router, keys), **options))
        self._scheme = "https" if self._http.config.is_ssl else "http"
        host, port, *_ = listeners[0].getsockname()
        reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        router.pool.address = self._url(reachable, port) + (router.settings.api_prefix or "")

    def _url(self, host: str, port: int) -> str:
        return f"{self._scheme}://[{host}]:{port}" if ":" in host else f"{self._scheme}://{host}:{port}"

    async def _load(self) -> None:
        """Load the only model, whose failure now ends the server. A folder's models wait to be asked for."""
        if not (model := self._router.only_model):
            return log.info("models: %s", ", ".join(model.name for model in self._router.models()) or "none yet")
        with self._router.pool.lease(model) as lease:
            try:
                await lease
            except LoadError as error:
                raise GgtoolError(error.problem) from None

    async def _drain(self, seconds: float) -> None:
        log.info(DRAINING)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds if seconds >= 0 else None):
                while not self._router.pool.is_idle:
                    await asyncio.sleep(0.05)

    async def run(self) -> None:
        """Serve until the pool's `stopping` is set, and then drain. To cancel it fails the requests that are left."""
        pool, drain_seconds = self._router.pool, self._router.settings.drain_timeout
        self._http.closing, serving = asyncio.Future(), asyncio.create_task(self._http.serve(self._listeners))
        serving.add_done_callback(lambda _: pool.stopping.set())  # its error is raised below
        try:
            await self._load()
            self.is_ready = True
            for host, port, *_ in (listener.getsockname() for listener in self._listeners):
                log.info("listening on %s", self._url(host, port))
            await pool.stopping.wait()
            if drain_seconds and not (pool.is_idle or pool.failure):
                await self._drain(drain_seconds)
        finally:
            self._router.workers.close(StoppingError())
            await pool.close()
            self._http.closing.set_result(None)
            await serving
        if pool.failure:
            raise GgtoolError(pool.failure)

    async def run_until_signalled(self) -> None:
        """Drain on the first SIGTERM, and stop at once on any other. asyncio itself cancels this on Ctrl-C."""
        loop, task, pool = asyncio.get_running_loop(), asyncio.current_task(), self._router.pool

        def stop() -> None:
            if task and (pool.stopping.is_set() or not self.is_ready):
                task.cancel()
            pool.stopping.set()

        system.keep_signals_from_event_loop()
        system.on_stop_request(lambda *_: loop.call_soon_threadsafe(stop))
        try:
            await self.run()
        finally:
            system.on_stop_request(signal.SIG_IGN)


def serve(settings: Settings, given: Collection[str], is_auto: bool) -> None:
    """Run until SIGTERM or Ctrl-C. The port is taken first, so that a clash shows before a long load."""
    router, keys = Router(settings, given, is_auto), api_keys(settings)
    with ExitStack() as stack, suppress(asyncio.CancelledError, KeyboardInterrupt):
        listeners = [stack.enter_context(listen(host, settings.port)) for host in hosts_of(settings)]
        server = Server(router, keys, listeners)
        for host in (listener.getsockname()[0] for listener in listeners if not keys):
            if not ipaddress.ip_address(host).is_loopback:
                warning = "anyone who can reach %s can use this server: it has no authentication; pass --api-key"
                log.warning(warning, host)
        asyncio.run(server.run_until_signalled())
