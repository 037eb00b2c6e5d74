"""The object that `/api/chat` and `/api/generate` answer with, whole or as each line of a stream."""

from collections.abc import Sequence
from datetime import UTC, datetime

from ggtool.server.apis.wire import Json


def line(model_name: str, is_chat: bool, text: str = "", thought: str = "", calls: Sequence[Json] = ()) -> Json:
    extras: Json = {name: value for name, value in (("thinking", thought), ("tool_calls", calls)) if value}
    said = {"message": {"role": "assistant", "content": text} | extras} if is_chat else {"response": text} | extras
    return {"model": model_name, "created_at": datetime.now(UTC), **said, "done": False}


def ending(reason: str) -> Json:
    return {"done": True, "done_reason": reason}
