"""Errors as HTTP replies."""

from http import HTTPStatus
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse

from ggtool.engine.request import ContextExceededError
from ggtool.errors import GgtoolError, RequestError

_TYPES = {404: "not_found_error", 500: "server_error", 503: "unavailable_error"}


def describe(error: Exception) -> dict[str, Any]:
    """The `error` object of a reply. Its `code` is the HTTP status."""
    extra: dict[str, Any] = {}
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, RequestError):
        status, message, extra = 400, str(error), {"param": error.field}
    else:
        status, message = 500, str(error) if isinstance(error, GgtoolError) else HTTPStatus(500).phrase
    if isinstance(error, ContextExceededError):
        extra |= {"type": "exceed_context_size_error", "n_prompt_tokens": error.n_prompt_tokens, "n_ctx": error.n_ctx}
    return {"code": status, "message": message, "type": _TYPES.get(status, "invalid_request_error")} | extra


def error_response(_: Request, error: Exception) -> JSONResponse:
    body = describe(error)
    return JSONResponse({"error": body}, body["code"], error.headers if isinstance(error, HTTPException) else None)
