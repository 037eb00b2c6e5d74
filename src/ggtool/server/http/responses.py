"""Writes JSON responses, and an error as a response and a line in the log."""

import logging

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from ggtool.errors import shortened
from ggtool.server.apis.errors import describe
from ggtool.server.apis.wire import encode
from ggtool.server.errors import StatusError

log = logging.getLogger(__name__)

RETRY_AFTER_SECONDS = 1
STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}  # the second is for nginx


class JsonResponse(JSONResponse):
    def render(self, content: object) -> bytes:
        return encode(content)


def log_refusal(http: Request, error: Exception) -> None:
    body, path = describe(error), shortened(http.scope["path"], 200)
    if not path.endswith("/health"):  # which is polled while the model loads
        line = " ".join(f"{http.method} {path}: {body['code']} {body['message']}".split())
        log.log(logging.ERROR if body["code"] == 500 else logging.INFO, "%s%s", http.scope.get("label", ""), line)


def error_response(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # from Starlette's own routing
        message = f"this server has no route {http.scope['path']}" if error.status_code == 404 else error.detail
        error = StatusError(error.status_code, message, dict(error.headers or {}))
    log_refusal(http, error)
    body = http.scope["dialect"].error_body(error)
    status, headers = describe(error)["code"], error.headers if isinstance(error, StatusError) else {}
    return JsonResponse(body, status, headers | ({"Retry-After": str(RETRY_AFTER_SECONDS)} if status == 503 else {}))
