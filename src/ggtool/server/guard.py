"""Who may use the server."""

import hashlib
import hmac
from collections.abc import Collection, Sequence

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ggtool.errors import GgtoolError
from ggtool.prepare.loaded_model import read_typed_file
from ggtool.recipe.schema import Settings
from ggtool.server.errors import error_response


def api_keys(settings: Settings) -> list[str]:
    keys = list(settings.api_key or ())
    if path := settings.api_key_file:
        lines = [line.strip() for line in read_typed_file(path).splitlines()]
        if not (listed := [line for line in lines if line and not line.startswith("#")]):
            raise GgtoolError(f"{path}: it holds no key")
        keys += listed
    return keys


def _digest(key: bytes) -> bytes:
    """Digests have one length, so that the time to compare them does not tell a key's."""
    return hashlib.sha256(key).digest()


class KeyGuard:
    """Refuses before the body is read. With no keys, everyone passes."""

    def __init__(self, app: ASGIApp, keys: Sequence[str], open_paths: Collection[str]) -> None:
        self._app, self._open_paths = app, open_paths
        self._digests = [_digest(key.encode()) for key in keys]

    def _admits(self, http: Request) -> bool:
        scheme, _, token = http.headers.get("authorization", "").partition(" ")
        offered = (token.strip() if scheme.lower() == "bearer" else "", http.headers.get("x-api-key", ""))
        digests = [_digest(key.encode("latin-1")) for key in offered]  # the header's own bytes
        return sum(hmac.compare_digest(given, known) for given in digests for known in self._digests) > 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http, app = Request(scope), self._app
        if http.method == "OPTIONS":
            app = Response(status_code=204, headers={"Allow": "GET, POST, OPTIONS"})
        elif self._digests and scope["path"] not in self._open_paths and not self._admits(http):
            problem = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`"
            app = error_response(http, HTTPException(401, problem, {"WWW-Authenticate": "Bearer"}))
        await app(scope, receive, send)
