"""The chat page's routes. None needs a model."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from importlib import resources
from pathlib import PurePath

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response

from ggtool.recipe.schema import Settings
from ggtool.server.http.intake import read_body

Routes = dict[str, Callable[[Request], Awaitable[Response]]]
MAX_MARKDOWN_BYTES = 1 << 18
_STATIC = resources.files("ggtool.server.page") / "static"
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
FILES = {
    "/" + file.name.removesuffix("index.html"): (file, media_type)
    for file in _STATIC.iterdir()
    if (media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix))
}
# The browser itself then refuses outside requests and inline script, whatever a model writes.
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # or a link's host is looked up unasked
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
_RENDERER = ThreadPoolExecutor(1, "markdown")


async def page_file(http: Request) -> Response:
    file, media_type = FILES["/" + http.scope["path"].rpartition("/")[2]]
    return Response(file.read_bytes(), 200, _HEADERS, media_type)


async def _add_slash(http: Request) -> Response:
    """Redirect the bare prefix to the page. The address is relative, so that it holds behind a proxy."""
    return RedirectResponse(f"./{http.scope['path'].rpartition('/')[2]}/")


def _render(text: str) -> Response:
    from ggtool.server.page.markdown import render

    return JSONResponse(asdict(render(text)))


async def _markdown(http: Request) -> Response:
    body = b"".join(await read_body(http, MAX_MARKDOWN_BYTES))
    return await asyncio.wrap_future(_RENDERER.submit(_render, body.decode(errors="replace")))


async def _no_page(http: Request) -> Response:
    """Answer only a HEAD, which Ollama's command sends before anything else to see that a server is there."""
    if http.method != "HEAD":
        raise HTTPException(404)
    return Response()


def open_routes(settings: Settings) -> Routes:
    """Return the routes that take GET, and need no key."""
    bare_prefix: Routes = {"": _add_slash} if settings.api_prefix else {}
    return dict.fromkeys(FILES, page_file) | bare_prefix if settings.webui else {"/": _no_page}


def posted_routes(settings: Settings) -> Routes:
    return {"/markdown": _markdown} if settings.webui else {}
