"""The chat page's routes. None needs a model."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import cache, partial
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import PurePath

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response

from ggtool.recipe.schema import Settings
from ggtool.server.http.intake import read_body

Routes = dict[str, Callable[[Request], Awaitable[Response]]]
MAX_MARKDOWN_BYTES = 1 << 18
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
# The browser itself then refuses outside requests and inline script, whatever a model writes. MathML is laid out
# by style attributes, which can fetch no more than the rest.
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; style-src-attr 'unsafe-inline'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # or a link's host is looked up unasked
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
_RENDERER_STACK_BYTES = 16 << 20  # typesetting a deep formula may take 2 MB, which is all that Windows gives a thread


async def _file(file: Traversable, media_type: str, http: Request) -> Response:
    return Response(file.read_bytes(), 200, _HEADERS, media_type)


def _files_in(folder: Traversable, path: str) -> Routes:
    routes: Routes = {}
    for entry in folder.iterdir():
        if entry.is_dir():
            routes |= _files_in(entry, f"{path}{entry.name}/")
        elif media_type := _MEDIA_TYPES.get(PurePath(entry.name).suffix):
            routes[path + entry.name.removesuffix("index.html")] = partial(_file, entry, media_type)
    return routes


async def _add_slash(http: Request) -> Response:
    """Redirect the bare prefix to the page. The address is relative, so that it holds behind a proxy."""
    return RedirectResponse(f"./{http.scope['path'].rpartition('/')[2]}/")


@cache
def _renderer() -> ThreadPoolExecutor:
    renderer, usual_bytes = ThreadPoolExecutor(1, "markdown"), threading.stack_size(_RENDERER_STACK_BYTES)
    renderer.submit(int)  # starts its thread
    threading.stack_size(usual_bytes)
    return renderer


def _render(text: str) -> Response:
    from ggtool.server.page.markdown import render

    return JSONResponse(asdict(render(text)))


async def _markdown(http: Request) -> Response:
    body = b"".join(await read_body(http, MAX_MARKDOWN_BYTES))
    return await asyncio.wrap_future(_renderer().submit(_render, body.decode(errors="replace")))


async def _no_page(http: Request) -> Response:
    """Answer only a HEAD, which Ollama's command sends before anything else to see that a server is there."""
    if http.method != "HEAD":
        raise HTTPException(404)
    return Response()


def open_routes(settings: Settings) -> Routes:
    """Return the routes that take GET, and need no key."""
    bare_prefix: Routes = {"": _add_slash} if settings.api_prefix else {}
    files = _files_in(resources.files("ggtool.server.page") / "static", "/")
    return files | bare_prefix if settings.webui else {"/": _no_page}


def posted_routes(settings: Settings) -> Routes:
    return {"/markdown": _markdown} if settings.webui else {}
