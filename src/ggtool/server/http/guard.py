"""The guards that decide who may use the server: API keys, origins and host names."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Collection, Sequence
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ggtool.errors import GgtoolError
from ggtool.formats.typed_text import read_typed_lines
from ggtool.recipe.schema import Settings
from ggtool.server.errors import StatusError
from ggtool.server.http.responses import error_response

_APP_SCHEMES = ("app", "file", "tauri", "vscode-file", "vscode-webview")  # a browser sends a file's origin as `null`


def api_keys(settings: Settings) -> list[str]:
    keys = list(settings.api_key or ())
    if path := settings.api_key_file:
        if not (listed := [line for line in read_typed_lines(path) if line and not line.startswith("#")]):
            raise GgtoolError(f"{path}: it holds no key")
        keys += listed
    return keys


def hosts_of(settings: Settings) -> list[str]:
    return [host.strip() for host in settings.host.split(",")]


def _digest(key: bytes) -> bytes:
    """Hash a key, so that the time of a comparison does not tell its length."""
    return hashlib.sha256(key).digest()


def key_owner(http: Request) -> str:
    """Return the hash of the key that admitted a request, which owns its cached prompts. With no keys it is empty."""
    return str(http.scope.get("key_owner", ""))


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return None


def _name_in(authority: str) -> str:
    return re.sub(r":\d*$", "", authority).lower().removesuffix(".")


def _is_local(name: str) -> bool:
    address = _address(name)
    return address.is_loopback if address else name == "localhost" or name.endswith(".localhost")


def is_allowed_origin(settings: Settings, has_keys: bool, origin: str) -> bool:
    """Whether the pages of another origin may use the server. No site can take an installed app's scheme."""
    if settings.cors_origins:
        return bool({"*", origin} & set(settings.cors_origins))
    scheme, _, authority = origin.partition("://")
    return has_keys or scheme in _APP_SCHEMES or (scheme in ("http", "https") and _is_local(_name_in(authority)))


class SiteGuard:
    """Keeps out the pages of other sites, which a browser on this machine would let in.

    CORS alone only hides the reply: a browser sends a plain-text POST without asking first. And a site that points
    its own name at this machine is no other origin at all, so only the Host header gives it away.
    """

    def __init__(self, app: ASGIApp, settings: Settings, has_keys: bool) -> None:
        self._app, self._allows = app, partial(is_allowed_origin, settings, has_keys)
        self._hosts = {name.lower() for name in (*(settings.allowed_hosts or ()), "host.docker.internal")}
        if has_keys or not all(map(_is_local, hosts_of(settings))):
            self._hosts.add("*")

    def _problem(self, http: Request) -> str | None:
        host, origin = http.headers.get("host", ""), http.headers.get("origin")
        if (http.headers.get("sec-fetch-site"), http.headers.get("sec-fetch-mode")) == ("cross-site", "no-cors"):
            origin = origin or "null"  # the GET of an <img> names no origin, and could load a model
        name = _name_in(host)
        if name and not ({"*", name} & self._hosts or _is_local(name) or _address(name)):
            return f"the host {name!r} is not this machine; allow it with --allowed-hosts, or set --api-key"
        if origin is None or self._allows(origin) or origin.partition("://")[2] == host:
            return None
        return f"pages of {origin!r} may not use this server; start it with --cors-origins {origin}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        problem = self._problem(http := Request(scope))
        await (error_response(http, StatusError(403, problem)) if problem else self._app)(scope, receive, send)


class KeyGuard:
    """Refuses a request without a valid key, before its body is read. With no keys, everyone passes."""

    def __init__(self, app: ASGIApp, keys: Sequence[str], open_paths: Collection[str]) -> None:
        self._app, self._open_paths = app, open_paths
        self._digests = [_digest(key.encode()) for key in keys]

    def _admits(self, http: Request) -> bool:
        scheme, _, token = http.headers.get("authorization", "").partition(" ")
        offered = (token.strip() if scheme.lower() == "bearer" else "", http.headers.get("x-api-key", ""))
        digests = [_digest(key.encode("latin-1")) for key in offered]  # the header's own bytes
        matches = [known for given in digests for known in self._digests if hmac.compare_digest(given, known)]
        http.scope["key_owner"] = matches[0].hex() if matches else ""
        return bool(matches)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http, app = Request(scope), self._app
        if http.method == "OPTIONS":
            app = Response(status_code=204, headers={"Allow": "GET, POST, OPTIONS"})
        elif self._digests and scope["path"] not in self._open_paths and not self._admits(http):
            problem = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`"
            app = error_response(http, StatusError(401, problem, {"WWW-Authenticate": "Bearer"}))
        await app(scope, receive, send)
