"""A conversation's messages as typed parts, which become text only for the chat template."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ggtool.formats.images import Picture
from ggtool.text.history import Message
from ggtool.text.image_marks import mark
from ggtool.text.tools import Toolbox, to_json


@dataclass(frozen=True)
class Attachment:
    """A part that is not text, as the client sent it. `with_pictures` replaces it."""

    field: str
    kind: str
    address: str | None  # of an image: a `data:` URL, base64 or a link. None for any other kind


@dataclass(frozen=True)
class ToolReference:
    """Stands for the definition of a deferred tool."""

    name: str


MessagePart = str | Picture | Attachment | ToolReference


@dataclass(frozen=True)
class ChatMessage:
    role: str
    parts: Sequence[MessagePart] = ()  # each on a line of its own, but for pictures
    thought: str = ""
    tool_calls: Sequence[dict[str, Any]] = ()  # each from `past_call`
    tool_call_id: str | None = None
    name: str | None = None
    is_error: bool = False  # of a tool's result


def for_template(messages: Sequence[ChatMessage], toolbox: Toolbox) -> tuple[list[Message], list[Picture]]:
    """Return the messages as a template takes them, and the pictures that the marks in their text refer to."""
    pictures: list[Picture] = []
    unseen = {tool.name: tool for tool in toolbox.tools if tool.is_deferred}

    def text_of(part: MessagePart) -> str:
        if isinstance(part, Picture):
            pictures.append(part)
            return mark(len(pictures) - 1)
        if isinstance(part, ToolReference):
            # A tool is shown where it is first referred to, so that finding one leaves the prompt before it alone.
            if tool := unseen.pop(part.name, None):
                return f"<additional_tools>\n{to_json(tool.for_template()['function'])}\n</additional_tools>"
            return part.name
        assert isinstance(part, str)
        return part

    def flattened(message: ChatMessage) -> Message:
        is_text = [not isinstance(part, Picture) for part in message.parts]
        content = "".join(
            "\n" * (at > 0 and is_text[at - 1] and is_text[at]) + text_of(part) for at, part in enumerate(message.parts)
        )
        others = {key: getattr(message, key) for key in ("name", "tool_calls", "tool_call_id")}
        given = {key: value for key, value in (others | {"reasoning_content": message.thought}).items() if value}
        return {"role": message.role, "content": "Error: " * message.is_error + content} | given

    return list(map(flattened, messages)), pictures
