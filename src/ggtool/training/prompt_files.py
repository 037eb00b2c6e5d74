"""`--prompts`: lines of text, a table, or conversations in the JSON forms that APIs, logs and data sets use."""

import csv
import hashlib
import io
import json
import logging
import re
from collections.abc import Iterator, Sequence
from itertools import groupby, islice, zip_longest
from pathlib import Path
from typing import Any

from ggtool.errors import GgtoolError
from ggtool.formats.typed_text import read_typed_file
from ggtool.text.history import Message
from ggtool.training.prompts import Chat, asking

log = logging.getLogger(__name__)

MAX_CHARACTERS = 256_000_000
_MAX_TITLE_LINES = 20  # above a table's header
_RULE = re.compile(r"^[ \t]*---+[ \t]*$", re.MULTILINE)
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)*\{\s*"|\s*\[\s*"')
_SPACE = re.compile(r"\s*")
_LISTS = ("messages", "conversations", "conversation", "prompt", "input", "body", "request", "prompts", "data")
_TEXTS = ("prompt", "instruction", "question", "text", "input")
_MATERIAL = ("input", "context")  # that a record gives beside its prompt
_ROLES = {"user": "user", "human": "user", "system": "system", "developer": "system"}
_ROLES |= dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant")
_TOOL_ROLES = ("tool", "function", "observation", "ipython")  # how they begin


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or {"from", "value"} <= value.keys())


def _text_of(content: Any) -> str:
    """Return a message's text, without images, tool calls and their results."""
    if isinstance(content, list):
        return "\n".join(filter(None, map(_text_of, content)))
    text = content.get("text") if isinstance(content, dict) else content
    # A log that cut a message short may have left half of a surrogate pair.
    return text.encode(errors="ignore").decode().replace("\r\n", "\n").strip() if isinstance(text, str) else ""


def _messages(values: Sequence[Any]) -> Iterator[Message]:
    for value in filter(_is_message, values):
        role = str(value.get("role", value.get("from"))).strip().lower()
        if role.startswith(_TOOL_ROLES):
            continue
        if role not in _ROLES:
            raise ValueError(f"the role {role!r} is none of system, user, assistant and tool")
        if text := _text_of(value.get("content", value.get("value", value.get("parts")))):
            yield {"role": _ROLES[role], "content": text}


def _conversations(value: Any) -> Iterator[list[Message]]:
    if isinstance(value, str):
        yield asking(_text_of(value))
    elif isinstance(value, list) and any(map(_is_message, value)):
        yield list(_messages(value))
    elif isinstance(value, list):
        for item in value:
            yield from _conversations(item)
    elif isinstance(value, dict):
        system = list(_messages([{"role": "system", "content": value.get("system") or value.get("system_prompt")}]))
        if key := next((key for key in _LISTS if isinstance(value.get(key), list | dict)), None):
            yield from (system + messages for messages in _conversations(value[key]))
        elif key := next((key for key in _TEXTS if isinstance(value.get(key), str)), None):
            keys = dict.fromkeys((key, *_MATERIAL))
            yield system + asking("\n\n".join(filter(None, (_text_of(value.get(each)) for each in keys))))
        else:
            raise ValueError(f"no prompt is here: a record needs `messages`, or one of {', '.join(_TEXTS)}")
    else:
        raise ValueError(f"{json.dumps(value)} is neither a prompt nor a conversation")


def _documents(text: str) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value, on one line or several, with the offset where it starts."""
    decoder, at = json.JSONDecoder(), 0
    while (space := _SPACE.match(text, at)) and (start := space.end()) < len(text):
        value, at = decoder.raw_decode(text, start)
        yield start, value


def _from_json(text: str, path: Path) -> list[list[Message]]:
    conversations, at = list[list[Message]](), 0
    try:
        # A message on each line makes one conversation.
        for are_messages, documents in groupby(_documents(text), lambda document: _is_message(document[1])):
            for start, value in [(0, [each for _, each in documents])] if are_messages else documents:
                at = start
                conversations += _conversations(value)
    except json.JSONDecodeError as error:
        raise GgtoolError(f"{path}: line {error.lineno}: broken JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        line = text.count("\n", 0, at) + 1
        raise GgtoolError(f"{path}: line {line}: {error}") from None
    return conversations


def _find_header(lines: io.StringIO, path: Path) -> tuple[int, str, list[str]]:
    """Read up to the row that names a prompt's column. Return its line, the separator that it has, and the names."""
    for number, line in enumerate(islice(lines, _MAX_TITLE_LINES), 1):
        for separator in ",;\t":
            if set(names := [name.strip().lower() for name in next(csv.reader([line], delimiter=separator))]) & set(
                _TEXTS
            ):
                return number, separator, names
    raise GgtoolError(f"{path}: a row at the top must name the columns, and one of them {', '.join(_TEXTS)}")


def _from_table(text: str, path: Path) -> list[list[Message]]:
    """Read a spreadsheet's rows as records."""
    csv.field_size_limit(MAX_CHARACTERS)
    n_before, separator, names = _find_header(lines := io.StringIO(text), path)
    if n_before > 1:
        log.info("%s: the table starts at line %d", path, n_before)
    rows = csv.reader(lines, delimiter=separator)
    try:
        conversations = list[list[Message]]()
        for row in rows:
            if any(row[len(names) :]):
                raise ValueError("it has more cells than the header; put quotes around a text with a separator")
            conversations += _conversations(dict(zip_longest(names, row[: len(names)], fillvalue="")))
    except (csv.Error, ValueError) as error:
        raise GgtoolError(f"{path}: line {n_before + rows.line_num}: {error}") from None
    return conversations


def _read(path: Path) -> list[list[Message]]:
    text, suffix = read_typed_file(path, max_characters=MAX_CHARACTERS), path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return _from_table(text, path)
    if suffix in (".json", ".jsonl", ".ndjson") or _STARTS_AS_JSON.match(text):
        return _from_json(text, path)
    return [asking(each.strip()) for each in (_RULE.split(text) if _RULE.search(text) else text.split("\n"))]


class _Start(Sequence[Message]):
    """The first messages of a conversation. A copy for each turn would take the square of its length."""

    def __init__(self, messages: list[Message], length: int) -> None:
        self._messages, self._indices = messages, range(length)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Message:  # type: ignore[override]  # nothing slices it
        return self._messages[self._indices[index]]


def _turns(messages: list[Message]) -> dict[bytes, Chat]:
    """Return what the model saw at each of the user's turns, by a hash of all of it."""
    turns, digest = dict[bytes, Chat](), hashlib.sha256()
    for length, message in enumerate(messages, 1):
        digest.update(json.dumps(message).encode())
        if message["role"] == "user" and message["content"]:
            turns[digest.digest()] = _Start(messages, length)
    return turns


def read_conversations(paths: Sequence[Path]) -> list[list[Chat]]:
    """Read the files, and return for each conversation what the model saw at each of its turns.

    Those with the same first turn count as one, because a log of requests repeats a conversation as it grows.
    """
    by_first_turn: dict[bytes, dict[bytes, Chat]] = {}
    for path in paths:
        conversations, n_before = list(filter(None, map(_turns, _read(path)))), len(by_first_turn)
        if not conversations:
            raise GgtoolError(f"{path}: it holds no prompt, nor any message from a user")
        for turns in conversations:
            by_first_turn.setdefault(next(iter(turns)), {}).update(turns)
        if n_repeats := len(conversations) - (len(by_first_turn) - n_before):
            log.info("%s: %d of its %d records repeat or continue another", path, n_repeats, len(conversations))
    return [list(turns.values()) for turns in by_first_turn.values()]
