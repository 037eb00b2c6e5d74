"""Errors in the shape of each API."""

from http import HTTPStatus

from ggtool.engine.request import ContextExceededError, QueueFullError
from ggtool.errors import GgtoolError, RequestError, shortened
from ggtool.server.apis.wire import Json
from ggtool.server.errors import StatusError

_MAX_MESSAGE = 1000
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    500: "server_error",
    501: "not_supported_error",
    503: "unavailable_error",
}
_ANTHROPIC_TYPES = {400: "invalid_request_error", 413: "request_too_large", 500: "api_error", 503: "overloaded_error"}


class StreamedRefusal(ContextExceededError):
    """The refusal of a prompt that is too long, for a client that must get it as a stream's events."""

    def __init__(self, error: ContextExceededError, events: list[Json]) -> None:
        super().__init__(error.n_prompt_tokens, error.n_ctx)
        self.events = events


def describe(error: Exception) -> Json:
    """Return the `error` object of a reply. Its `code` is the HTTP status."""
    extra: Json = {}
    if isinstance(error, StatusError):
        status, message = error.status, str(error)
    elif isinstance(error, QueueFullError):
        status, message = 503, str(error)
    elif isinstance(error, RequestError):
        status, message, extra = 400, str(error), {"param": shortened(error.field, _MAX_MESSAGE)}
    else:
        status, message = 500, str(error) if isinstance(error, GgtoolError) else HTTPStatus(500).phrase
    if isinstance(error, ContextExceededError):
        extra |= {"type": "exceed_context_size_error", "n_prompt_tokens": error.n_prompt_tokens, "n_ctx": error.n_ctx}
    if len(message) > _MAX_MESSAGE:  # it quotes the request
        message = f"{message[: _MAX_MESSAGE // 2]}...{message[-_MAX_MESSAGE // 2 :]}"
    return {"code": status, "message": message, "type": _TYPES.get(status, "invalid_request_error")} | extra


def anthropic_error(error: Exception) -> Json:
    body = describe(error)
    if isinstance(error, ContextExceededError):  # Claude Code compacts its history on these words
        body["message"] = f"prompt is too long: {error.n_prompt_tokens} tokens > {error.n_ctx - 1} maximum"
    else:
        body["type"] = _ANTHROPIC_TYPES.get(body["code"], body["type"])
    return {"type": "error", "error": body}


def ollama_error(error: Exception) -> Json:
    return {"error": describe(error)["message"]}
