"""`--prompts`: lines of text, a table, or conversations in the JSON forms that APIs, logs and data sets use."""

import csv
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
from ggtool.prompting import saved_conversation
from ggtool.text.history import Message
from ggtool.training.chat_logs import is_message, read_messages, read_tools, session_messages, text_of
from ggtool.training.prompts import asking
from ggtool.training.turns import is_question, opening_of

log = logging.getLogger(__name__)

MAX_CHARACTERS = 256_000_000
_MAX_TITLE_LINES = 20  # above a table's header
_RULE = re.compile(r"^[ \t]*---+[ \t]*$", re.MULTILINE)
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)*\{\s*"|\s*\[\s*"')
_SPACE = re.compile(r"\s*")
_LISTS = ("messages", "conversations", "conversation", "prompt", "input", "body", "request", "prompts", "data")
_TEXTS = ("prompt", "instruction", "question", "text", "input")
_MATERIAL = ("input", "context")  # that a record gives beside its prompt


def _conversations(value: Any) -> Iterator[list[Message]]:
    if isinstance(value, str):
        yield asking(text_of(value))
    elif isinstance(value, list) and any(map(is_message, value)):
        yield read_messages(value)
    elif isinstance(value, list):
        for item in value:
            yield from _conversations(item)
    elif isinstance(value, dict):
        if value.get("format") == saved_conversation.FORMAT:
            saved_conversation.check_version(value)
        tools = read_tools(value)
        system = read_messages([{"role": "system", "content": value.get("system") or value.get("system_prompt")}])
        if key := next((key for key in _LISTS if isinstance(value.get(key), list | dict)), None):
            yield from (tools + system + messages for messages in _conversations(value[key]))
        elif key := next((key for key in _TEXTS if isinstance(value.get(key), str)), None):
            keys = dict.fromkeys((key, *_MATERIAL))
            yield tools + system + asking("\n\n".join(filter(None, (text_of(value.get(each)) for each in keys))))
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
        documents = list(_documents(text))
        if session := session_messages([value for _, value in documents]):
            return [read_messages(session)]
        # A message on each line makes one conversation.
        for are_messages, run in groupby(documents, lambda document: is_message(document[1])):
            for start, value in [(0, [each for _, each in run])] if are_messages else run:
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


def read_conversations(paths: Sequence[Path]) -> list[list[Message]]:
    conversations, openings = list[list[Message]](), set[str]()
    for path in paths:
        found = [messages for messages in _read(path) if any(is_question(m) or m["role"] == "tool" for m in messages)]
        if not found:
            raise GgtoolError(f"{path}: it holds no prompt, nor any message from a user")
        new_openings = set(map(opening_of, found)) - openings
        if n_repeats := len(found) - len(new_openings):
            log.info("%s: %d of its %d records repeat or continue another", path, n_repeats, len(found))
        conversations, openings = conversations + found, openings | new_openings
    return conversations
