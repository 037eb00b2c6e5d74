"""Reshapes conversations, as agents send them, into what a template accepts."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from ggtool.text.reasoning import CLOSE, OPEN
from ggtool.text.tools import TAGGED_JSON, Tool, to_json

Message = dict[str, Any]  # role and content, and any of reasoning_content, tool_calls, tool_call_id and name

RESULT_OPEN, RESULT_CLOSE = "<tool_response>", "</tool_response>"
_STAND_IN_QUERY = "Continue."
# Claude Code changes this line with every request. A proxy may have glued the next block to its last field.
_BILLING_HEADER = re.compile(r"\A\s*x-anthropic-billing-header:(?:(?: *[\w-]+=[^;\s]*;)++(?=\S)|.*)\s*")
_HOW_TO_CALL = "To call one, write this, and its result will come in the next message:\n"


def _n_leading_system(messages: Sequence[Message]) -> int:
    return len(list(takewhile(lambda message: message["role"] == "system", messages)))


def with_thought_apart(message: Message) -> Message:
    """Move a thought that opens an assistant's content, where some clients put it, to `reasoning_content`."""
    if message["role"] != "assistant" or not (content := message["content"].lstrip()).startswith(OPEN):
        return message
    thought, _, answer = content.removeprefix(OPEN).partition(CLOSE)
    thought = thought.strip() if CLOSE in content else thought.lstrip()
    given = message.get("reasoning_content", "")
    thoughts = [given] if given.strip() == thought else [given, thought]
    return message | {"content": answer.lstrip(), "reasoning_content": "\n\n".join(filter(None, thoughts))}


def without_billing_header(messages: Sequence[Message]) -> list[Message]:
    kept = []
    for message in messages:
        if message["role"] != "system" or not (header := _BILLING_HEADER.match(message["content"])):
            kept.append(message)
        elif rest := message["content"][header.end() :]:
            kept.append(message | {"content": rest})
    return kept


def with_one_leading_system(messages: Sequence[Message], addition: str = "") -> list[Message]:
    n_leading = _n_leading_system(messages)
    text = "\n\n".join(filter(None, [*(message["content"] for message in messages[:n_leading]), addition]))
    return [{"role": "system", "content": text}] * bool(n_leading or addition) + list(messages[n_leading:])


def _is_query(message: Message) -> bool:
    text = message["content"].strip()
    return message["role"] == "user" and not (text.startswith(RESULT_OPEN) and text.endswith(RESULT_CLOSE))


def with_query(messages: Sequence[Message], is_needed: bool) -> list[Message]:
    """Put in a stand-in for the user's first turn if compaction has dropped it. Its place keeps the prefix stable."""
    n_leading = _n_leading_system(messages)
    first = messages[n_leading] if n_leading < len(messages) else {}
    if first.get("tool_calls") or first.get("role") == "tool" or (is_needed and not any(map(_is_query, messages))):
        return [*messages[:n_leading], {"role": "user", "content": _STAND_IN_QUERY}, *messages[n_leading:]]
    return list(messages)


def alternating(messages: Sequence[Message]) -> list[Message]:
    """Merge the messages into turns that alternate from the user's, with system messages as the user's."""
    turns: list[list[Message]] = [[{"role": "user", "content": ""}]]
    for message in messages:
        message = message | {"role": "user"} if message["role"] == "system" else message
        if message["role"] == turns[-1][-1]["role"] != "tool" and "tool_calls" not in turns[-1][-1]:
            turns[-1].append(message)
        else:
            turns.append([message])
    return [turn[-1] | {"content": "\n\n".join(filter(None, (each["content"] for each in turn)))} for turn in turns]


def with_tools_as_text(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """Write tools, calls and results as plain text, for a template that knows nothing of tools."""
    plain: list[Message] = []
    for previous, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            result = f"{RESULT_OPEN}\n{message['content']}\n{RESULT_CLOSE}"
            if previous.get("role") == "tool":
                plain[-1]["content"].append(result)
            else:
                plain.append({"role": "user", "content": [result]})
        else:
            calls = (
                TAGGED_JSON.header(call["function"]["name"])
                + to_json(call["function"]["arguments"])
                + TAGGED_JSON.footer
                for call in message.get("tool_calls", ())
            )
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            plain.append(rest | {"content": list(filter(None, [message["content"], *calls]))})
    plain = [message | {"content": "\n".join(message["content"])} for message in plain]
    if not tools:
        return plain
    listing = "\n".join(to_json(tool.for_template()["function"]) for tool in tools)
    example = TAGGED_JSON.header("NAME") + "{...}" + TAGGED_JSON.footer
    return with_one_leading_system(plain, f"You can call these tools:\n{listing}\n\n{_HOW_TO_CALL}{example}")
