"""A conversation's messages as typed parts, which become text only for the chat template."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from ggtool.formats.images import Picture
from ggtool.text.history import Message
from ggtool.text.image_marks import mark
from ggtool.text.tools import Toolbox, to_json

_NO_RESULT = "[no result]"

Reading = Picture | str  # of an image: its picture, or why it has none


@dataclass(frozen=True)
class Attachment:
    """A part that is not text, as the client sent it. `with_pictures` replaces it."""

    field: str
    kind: str
    image: Reading | None  # None for any other kind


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


def _in_order_of(calls: Sequence[dict[str, Any]], following: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Return the messages that follow some calls, with the results among them in the calls' order."""
    places = {call["id"]: place for place, call in enumerate(calls)}
    results = [message for message in following if message.role == "tool"]
    if len(places) < len(calls) or not results or any(result.tool_call_id not in places for result in results):
        return list(following)  # the ids say nothing, so the order is all that there is
    answered = {result.tool_call_id for result in results}
    passed_over = (call["id"] for call in calls[: max(map(places.__getitem__, answered))] if call["id"] not in answered)
    results += (ChatMessage("tool", [_NO_RESULT], tool_call_id=call_id) for call_id in passed_over)
    first = next(index for index, message in enumerate(following) if message.role == "tool")
    later = (message for message in following[first:] if message.role != "tool")
    return [*following[:first], *sorted(results, key=lambda result: places[result.tool_call_id]), *later]


def _with_results_in_order(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Line each result up with its call. Many templates print no ids, so the model goes by position."""
    starts = [index for index, message in enumerate(messages) if message.role == "assistant"]
    ordered = list(messages[: starts[0]] if starts else messages)
    for start, stop in pairwise([*starts, len(messages)]):
        ordered += [messages[start], *_in_order_of(messages[start].tool_calls, messages[start + 1 : stop])]
    return ordered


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

    return list(map(flattened, _with_results_in_order(messages))), pictures
