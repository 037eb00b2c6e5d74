"""HTTP to one ggtool server. `http.client` uses no proxy and follows no redirect, so the key goes nowhere else."""

import json
import socket
import threading
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from queue import Empty, SimpleQueue
from urllib.parse import quote, urlsplit

from ggtool.chat.model import Json
from ggtool.errors import GgtoolError, RequestError

CONNECT_SECONDS = 10  # a reply has no limit, since it may wait for a slot, a load or a long prompt
_IDLE_SECONDS = 0.1  # between the empty chunks of a silent stream
_BUSY = (408, 429, 502, 503, 504)  # all but 503 are also what a proxy says of a server that is away


class UnavailableError(GgtoolError):
    """The server is away, loading or full, so the same request may work later."""

    def __init__(self, message: str, retry_seconds: float = 1) -> None:
        super().__init__(message)
        self.retry_seconds = retry_seconds


class StatusError(GgtoolError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class ServerLink:
    """Each request has a connection of its own, so threads can share the link."""

    def __init__(self, url: str, key: str | None) -> None:
        """No error quotes `key`, or a `url` that might hold one."""
        try:
            parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            self._host, self._port = (parts.hostname or "").encode("idna").decode(), parts.port
            is_valid = parts.scheme in ("http", "https") and self._host.isprintable() and " " not in self._host
        except ValueError:
            is_valid = False
        if not (is_valid and self._host) or "@" in url or parts.query:
            raise GgtoolError("the server's address must be like http://HOST:PORT, with no password or query")
        if not (key := (key or "").strip()).isprintable():
            raise GgtoolError("the API key has a line break, or another character that cannot be sent")
        self._is_secure, self._prefix = parts.scheme == "https", parts.path.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": b"application/json"}
        self._headers |= {"Authorization": f"Bearer {key}".encode()} if key else {}
        self.url = f"{parts.scheme}://{parts.netloc}{self._prefix}"
        self.has_answered = False

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, HTTPException) as error:
            problem = getattr(error, "strerror", None) or str(error).strip()
            raise UnavailableError(f"no answer from {self.url}: {problem}") from None
        except (ValueError, RecursionError):
            raise GgtoolError(f"{self.url} does not answer as a ggtool server does") from None

    def _connect(self) -> HTTPConnection:
        kind = HTTPSConnection if self._is_secure else HTTPConnection
        connection = kind(self._host, self._port or kind.default_port, timeout=CONNECT_SECONDS)
        connection.connect()
        connection.sock.settimeout(None)
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        return connection

    def _refusal(self, status: int, error: object, retry_after: str = "") -> GgtoolError:
        """Make the error for a reply's `error` object, which a proxy's reply lacks."""
        error = error if isinstance(error, dict) else {}
        message = str(error.get("message") or f"it answers with the status {status}")
        if status == HTTPStatus.BAD_REQUEST and (field := error.get("param")):
            return RequestError(field, message.removeprefix(f"{field}: "))
        if status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
            return RequestError("body", message.removeprefix("body: "))
        if status in _BUSY:
            return UnavailableError(f"{self.url}: {message}", int(retry_after) if retry_after.isdecimal() else 1)
        if status == HTTPStatus.UNAUTHORIZED:
            message = "the API key is missing or wrong; give it in GGTOOL_API_KEY or with --api-key"
        elif 300 <= status < 400:
            message = "it redirects, and redirects are not followed; give the server's own address"
        return StatusError(f"{self.url}: {message}", status)

    def _send(self, connection: HTTPConnection, path: str, body: Json | None) -> HTTPResponse:
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        connection.request(method, quote(self._prefix, "/%") + path, data, self._headers)
        response, self.has_answered = connection.getresponse(), True
        if response.status == HTTPStatus.OK:
            return response
        with response:
            try:
                error = _json_object(response.read()).get("error")
            except ValueError:
                error = None
        raise self._refusal(response.status, error, response.getheader("Retry-After", ""))

    def ask(self, path: str, body: Json | None = None) -> Json:
        """GET a route, or POST a body to it."""
        with self._reporting(), closing(self._connect()) as connection, self._send(connection, path, body) as response:
            return _json_object(response.read())

    def stream(self, path: str, body: Json) -> Generator[Json, None, None]:
        """Yield the server-sent events, and empty ones in a silence. A thread reads, so that Ctrl-C is never late."""
        arrived = SimpleQueue[Json | Exception]()

        def read() -> None:
            try:
                with self._reporting(), closing(connection), self._send(connection, path, body) as response:
                    for line in response:
                        if line.startswith(b"data: {"):
                            arrived.put(_json_object(line.removeprefix(b"data: ")))
                arrived.put(UnavailableError(f"{self.url}: the reply broke off"))  # unread, if the reply was whole
            except Exception as error:
                arrived.put(error)

        with self._reporting():
            connection = self._connect()
        sock, event = connection.sock, Json()
        threading.Thread(target=read, daemon=True).start()
        try:
            while "stop_type" not in event:
                try:
                    next_one = arrived.get(timeout=_IDLE_SECONDS)
                except Empty:
                    next_one = {}
                if isinstance(next_one, Exception):
                    raise next_one
                if error := next_one.get("error"):
                    raise self._refusal(error["code"], error)
                yield (event := next_one)
        finally:
            with suppress(OSError):  # the reader has closed it
                sock.shutdown(socket.SHUT_RDWR)


def _json_object(data: bytes) -> Json:
    if not isinstance(value := json.loads(data), dict):
        raise ValueError("not an object")
    return value
