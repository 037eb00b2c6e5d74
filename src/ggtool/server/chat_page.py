"""The chat page: three static files."""

from importlib import resources

from starlette.requests import Request
from starlette.responses import Response

FILES = {
    "/": ("index.html", "text/html"),
    "/chat.css": ("chat.css", "text/css"),
    "/chat.js": ("chat.js", "text/javascript"),
}
# The browser itself then refuses outside requests and inline script, whatever a model writes.
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


async def page_file(http: Request) -> Response:
    name, media_type = FILES["/" + http.scope["path"].rpartition("/")[2]]
    return Response(resources.files("ggtool.server").joinpath("page", name).read_bytes(), 200, _HEADERS, media_type)
