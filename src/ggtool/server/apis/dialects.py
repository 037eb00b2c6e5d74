"""How each API frames a stream and words a refusal. The path alone decides, so that the guards can use it too."""

from collections.abc import Iterable, Iterator

from ggtool.server.apis.errors import StreamedRefusal, anthropic_error, describe, ollama_error
from ggtool.server.apis.ollama.lines import line
from ggtool.server.apis.wire import KEEP_ALIVE, Json, encode, framed


class Dialect:
    """Server-sent events, and the errors of OpenAI and llama-server."""

    stream_type = "text/event-stream; charset=utf-8"
    streams_by_default = False

    def frame(self, data: Iterable[bytes], name: str | None) -> Iterator[bytes]:
        """Frame one message of a stream, whose JSON comes in pieces."""
        return framed(data, name)

    def keep_alive(self, model_name: str) -> bytes:
        """Return what keeps a silent stream open, and adds nothing to its reply."""
        return KEEP_ALIVE

    def error_body(self, error: Exception) -> Json:
        return {"error": describe(error)}

    def refusal_messages(self, error: Exception) -> list[Json]:
        """Return the messages that refuse a request whose stream has had only pings, if anything."""
        return [self.error_body(error)]

    def refusal(self, error: Exception) -> Iterator[bytes]:
        for message in self.refusal_messages(error):
            yield from self.frame([encode(message)], message.get("type"))


class _Anthropic(Dialect):
    def error_body(self, error: Exception) -> Json:
        return anthropic_error(error)


class _Responses(Dialect):
    def refusal_messages(self, error: Exception) -> list[Json]:
        if isinstance(error, StreamedRefusal):
            return error.events
        body = describe(error)
        own = {"code": body["type"], "message": body["message"], "param": body.get("param")}
        return [{"type": "error", "sequence_number": 0} | own | {"error": body}]


class _Ollama(Dialect):
    """One JSON object to a line. That format has no comments, so a ping is a piece of the reply with no text."""

    stream_type = "application/x-ndjson"
    streams_by_default = True

    def __init__(self, is_chat: bool) -> None:
        self._is_chat = is_chat

    def frame(self, data: Iterable[bytes], name: str | None) -> Iterator[bytes]:
        yield from data
        yield b"\n"

    def keep_alive(self, model_name: str) -> bytes:
        return encode(line(model_name, self._is_chat)) + b"\n"

    def error_body(self, error: Exception) -> Json:
        return ollama_error(error)


def dialect_of(path: str) -> Dialect:
    """Return the dialect of a path, given without `--api-prefix`. It need not be a route."""
    if path.startswith("/api/"):
        return _Ollama(is_chat=path == "/api/chat")
    if path.startswith("/v1/messages"):
        return _Anthropic()
    return _Responses() if path.endswith("/responses") else Dialect()
