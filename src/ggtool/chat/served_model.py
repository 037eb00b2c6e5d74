"""A model on a running server."""

import concurrent.futures
import logging
import math
import threading
import time
import unicodedata
from collections.abc import Collection, Generator
from concurrent.futures import Future
from http import HTTPStatus
from urllib.parse import urlencode

from ggtool.chat.model import CHAT, Description, Json, Route
from ggtool.chat.request_fields import with_defaults
from ggtool.chat.server_link import ServerLink, StatusError, UnavailableError
from ggtool.errors import GgtoolError, RequestError

log = logging.getLogger(__name__)

_N_FAULTS = 3  # failures inside the server on one request, after which that request gets the blame


def model_named(link: ServerLink, listing: Json, name: str | None) -> str:
    """Find a model in `/v1/models`. A server with one model answers to any name, so a wrong one must be caught here.

    With no name it is the only model, or else the only one that is in use.
    """
    if not isinstance(entries := listing.get("data"), list) or any(e.get("owned_by") != "ggtool" for e in entries):
        raise GgtoolError(f"{link.url} is not a ggtool server")
    if name:
        name = unicodedata.normalize("NFC", name)
        found = [entry for entry in entries if name in (entry["id"], *entry["aliases"])]
    else:
        found = [entry for entry in entries if entry["status"]["value"] != "unloaded"] or entries
    if len(found) != 1:
        problem = f"has no model {name!r}" if name else "needs a MODEL"
        raise GgtoolError(f"{link.url} {problem}; it has {', '.join(entry['id'] for entry in entries) or 'none'}")
    return str(found[0]["id"])


class ServedModel:
    def __init__(self, link: ServerLink, name: str | None, defaults: Json, patience_seconds: float = 0) -> None:
        """`defaults` are fields for each request. A whole reply waits `patience_seconds` for a server that is away."""
        self._link, self._patience_seconds = link, patience_seconds
        self._last_answered = self._last_warned = -math.inf  # of any thread's request
        name = model_named(link, self._ask("/v1/models"), name)
        props = self._ask("/props?" + urlencode({"model": name}))
        n_slots, self._defaults = props["total_slots"], defaults | {"model": name}
        self.description = Description(name, n_slots, props["kv_vram_cells"] // n_slots, props["modalities"]["vision"])

    def _ask(self, path: str, body: Json | None = None) -> Json:
        """Ask until the server answers. One that has never answered is not waited for: its address may be wrong."""
        first_failed = None
        while True:
            try:
                answer, self._last_answered = self._link.ask(path, body), time.monotonic()
                return answer
            except UnavailableError as error:
                first_failed = first_failed or time.monotonic()
                deadline = max(first_failed, self._last_answered) + self._patience_seconds
                if (seconds_left := deadline - time.monotonic()) <= 0 or not self._link.has_answered:
                    raise
                if time.monotonic() > self._last_warned + 60:
                    self._last_warned = time.monotonic()
                    log.warning("%s; trying again for up to %.0f s", error, seconds_left)
                time.sleep(min(max(error.retry_seconds, 0.1), seconds_left))

    def stream(self, route: Route, body: Json) -> Generator[Json, None, None]:
        return self._link.stream(route, with_defaults(body | {"stream": True}, self._defaults))

    def count_tokens(self, messages: list[Json]) -> int:
        return int(self._ask(f"{CHAT}/input_tokens", self._defaults | {"messages": messages})["input_tokens"])

    def _complete(self, body: Json, n_tries: int = _N_FAULTS) -> Json:
        try:
            reply = self._ask(CHAT, with_defaults(body, self._defaults))
        except StatusError as error:
            if error.status == HTTPStatus.NOT_FOUND and body.get("model"):
                raise RequestError("model", f"the server has no {body['model']!r}") from None
            if error.status != HTTPStatus.INTERNAL_SERVER_ERROR:
                raise
            if n_tries == 1:
                raise RequestError("body", f"the server failed on it {_N_FAULTS} times: {error}") from None
            return self._complete(body, n_tries - 1)
        if reply["model"] != self.description.name and not body.get("model"):
            raise GgtoolError(f"{self._link.url} now serves {reply['model']}, and not {self.description.name}")
        return reply

    def submit(self, body: Json) -> Future[Json]:
        future = Future[Json]()

        def complete() -> None:
            try:
                future.set_result(self._complete(body))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=complete, daemon=True).start()  # a pool's threads would hold up the exit on Ctrl-C
        return future

    def wait(self, futures: Collection[Future[Json]]) -> None:
        concurrent.futures.wait(futures, 0.2, concurrent.futures.FIRST_COMPLETED)  # Windows takes Ctrl-C in between
