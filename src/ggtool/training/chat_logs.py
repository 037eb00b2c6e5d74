"""Reads a conversation's messages and tools as APIs, agents' logs and data sets write them.

The forms are OpenAI's chats and Responses, Anthropic's, Ollama's, Gemini's and ShareGPT's. Images are left out.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ggtool.prompting.messages import ChatMessage, for_template
from ggtool.text.history import RESULT_CLOSE, RESULT_OPEN, Message
from ggtool.text.tools import RAW_INPUT, Tool, Toolbox, past_call, to_json

Record = dict[str, Any]
_ROLES = {"user": "user", "human": "user", "system": "system", "developer": "system"}
_ROLES |= dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant")
_TOOL_ROLES = ("tool", "function", "observation", "ipython")  # how they begin
_CALLS = ("tool_use", "tool_call", "function_call", "custom_tool_call")  # as the type of a part, or as a role
_RESULTS = ("tool_result", "function_call_output", "custom_tool_call_output")
_ITEMS = ("function_call", "custom_tool_call", "reasoning", *_RESULTS)  # of Responses, which have no role
# A result that lists anything else is a tool's own JSON.
_PARTS = ("text", "input_text", "output_text", "image", "image_url", "input_image", "document", "tool_reference")
_NOT_IN_A_NAME = re.compile(r'[\s<>"\\]')
_WRAPPED_RESULT = re.compile(rf"\s*{RESULT_OPEN}\n?(.*?)\n?{RESULT_CLOSE}\s*", re.DOTALL)


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    is_item = value.get("type") in _ITEMS and ("call_id" in value or isinstance(value.get("summary"), list))
    return "role" in value or {"from", "value"} <= value.keys() or is_item


def _whole(value: Any) -> Any:
    """Remove from every text the half of a surrogate pair that a log leaves where it cuts a message short."""
    if isinstance(value, dict):
        return {_whole(key): _whole(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_whole, value))
    return value.encode(errors="ignore").decode() if isinstance(value, str) else value


def text_of(content: Any) -> str:
    """Return a message's own text, without its images, calls and results."""
    if isinstance(content, list):
        return "\n".join(filter(None, map(text_of, content)))
    text = content.get("text") if isinstance(content, dict) else content
    return _whole(text).replace("\r\n", "\n").strip() if isinstance(text, str) else ""


def _records(value: Any) -> list[Record]:
    """Return the objects in a list, or a single one. Data sets often hold either as the text of its JSON."""
    if isinstance(value, str):
        with suppress(ValueError):
            value = _whole(json.loads(value))
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict)]


def _first(record: Record, *keys: str) -> Any:
    return next((record[key] for key in keys if record.get(key) is not None), None)


def _inner(record: Record) -> Record:
    """Return a tool or a call, which OpenAI's chats nest under their type."""
    return inner if isinstance(inner := _first(record, "function", "custom"), dict) else record


def _name(record: Record) -> str:
    """Return a tool's name. Those in data sets may have spaces, which a call cannot."""
    return _NOT_IN_A_NAME.sub("_", str(record.get("name") or ""))[:256]


def _call(record: Record) -> Record:
    call = _inner(record)
    arguments = _first(call, "arguments", "input", "args", "parameters") or {}
    if record.get("type") in ("custom", "custom_tool_call") or not isinstance(arguments, str | dict):
        arguments = {RAW_INPUT: arguments}
    return past_call(_name(call), arguments, str(_first(record, "call_id", "id") or ""))


def _result(record: Record) -> ChatMessage:
    content = _first(record, "content", "output", "value", "response")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") in _PARTS for part in content):
        content = "\n".join(part["text"] for part in content if isinstance(part.get("text"), str))
    text = content if isinstance(content, str) else "" if content is None else to_json(content)
    if wrapped := _WRAPPED_RESULT.fullmatch(text):  # which the template does again
        text = wrapped[1]
    call_id = str(_first(record, "tool_call_id", "tool_use_id", "call_id") or "") or None
    name = str(_first(record, "name", "tool_name") or "") or None
    return ChatMessage("tool", [text], tool_call_id=call_id, name=name, is_error=record.get("is_error") is True)


def _spoken(role: str, record: Record) -> Iterator[ChatMessage]:
    """Read a message of the system, the user or the assistant. The results among its parts come before it."""
    content = record.get("content", record.get("value", record.get("parts")))
    calls = _records(_first(record, "tool_calls", "function_call"))
    thoughts = [_first(record, "reasoning_content", "reasoning", "thinking")]
    for part in _records(content) if isinstance(content, list) else ():
        if part.get("type") in _RESULTS:
            yield _result(part)
        yield from map(_result, _records(part.get("functionResponse")))
        calls += [part] if part.get("type") in _CALLS else _records(part.get("functionCall"))
        thoughts.append(part.get("thinking"))
    said = ChatMessage(role, [text] if (text := text_of(content)) else [])
    yield replace(said, thought=text_of(thoughts), tool_calls=list(map(_call, calls))) if role == "assistant" else said


def _read(record: Record) -> Iterator[ChatMessage]:
    role = str(record.get("role", record.get("from", record.get("type")))).strip().lower()
    if role in _CALLS:
        calls = _records(_first(record, "value", "content")) or [record]
        yield ChatMessage("assistant", tool_calls=list(map(_call, calls)))
    elif role == "reasoning":
        yield ChatMessage("assistant", thought=text_of(record.get("content") or record.get("summary")))
    elif role in _RESULTS or (role.startswith(_TOOL_ROLES) and "parts" not in record):
        yield _result(record)
    elif role.startswith(_TOOL_ROLES):
        yield from (each for each in _spoken("user", record) if each.role == "tool")
    elif role in _ROLES:
        yield from _spoken(_ROLES[role], record)
    else:
        raise ValueError(f"the role {role!r} is none of system, user, assistant and tool")


def read_messages(values: Sequence[Any]) -> list[Message]:
    """Return the messages as the server gives them to a template. Many logs write one turn as several messages."""
    messages: list[ChatMessage] = []
    for message in (each for value in values if is_message(value) for each in _read(_whole(value))):
        if not (message.parts or message.thought or message.tool_calls):
            continue
        last = messages[-1] if messages else None
        if last and last.role == message.role == "assistant" and not (last.parts and message.parts):
            thought, calls = text_of([last.thought, message.thought]), [*last.tool_calls, *message.tool_calls]
            messages[-1] = ChatMessage("assistant", last.parts or message.parts, thought, calls)
        else:
            messages.append(message)
    return for_template(messages, Toolbox())[0]


def read_tools(record: Record) -> list[Message]:
    """Return the entry that leads a conversation with tools, if it has any. Those that a vendor runs are left out."""
    tools: list[Tool] = []
    for listed in _records(_whole(_first(record, "tools", "functions"))):
        for tool in _records(listed.get("functionDeclarations")) or [listed]:
            inner, kind = _inner(tool), tool.get("type") or "function"
            about, schema = inner.get("description"), _first(inner, "parameters", "input_schema")
            if kind == "custom" and schema is None and _name(inner):
                tools.append(Tool.custom("tools", _name(inner), about, None, ""))
            elif kind in ("function", "custom") and _name(inner):
                tools.append(Tool("tools", _name(inner), about, schema))
    functions = [tool.for_template()["function"] for tool in tools]
    return [{"role": "tools", "content": "", "tools": functions}] if tools else []


def session_messages(lines: Sequence[Any]) -> list[Any]:
    """Return the messages among the lines of a session that Claude Code or Codex has logged, or else none."""
    keys = {"user": "message", "assistant": "message", "response_item": "payload"}
    records = (line for line in lines if isinstance(line, dict) and "timestamp" in line)
    return [each for record in records if is_message(each := record.get(keys.get(str(record.get("type")), "")))]
