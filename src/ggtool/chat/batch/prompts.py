"""A batch's input: JSON Lines of requests, or plain text with a prompt on each line."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ggtool.chat.model import Json
from ggtool.errors import GgtoolError, RequestError
from ggtool.formats.typed_text import read_each_line

HASH_VERSION = "v1"  # of the answers' format, and of what `input_hash` covers
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_LOOKS_LIKE_REQUEST = re.compile(r'\{.*"(prompt|messages)"\s*:')


class Label(NamedTuple):
    """What ties an answer to its line."""

    number: int
    id: object  # the line's own, or else its number
    input_hash: str  # of the line, its id, and the flags that shape its answer


Line = tuple[Label, Json | RequestError]  # a request or a reply, or why the line has none


def _chat_body(request: Json, system: str) -> Json:
    """Make a line's request into that of a chat completion, whose other fields the model checks."""
    body = {field: value for field, value in request.items() if value is not None and field not in ("id", "stream")}
    if ("prompt" in body) == ("messages" in body):
        raise RequestError("input", "it needs either `prompt` or `messages`")
    if "prompt" in body:
        if not isinstance(prompt := body.pop("prompt"), str) or not prompt.strip():
            raise RequestError("prompt", "it must be text, and not empty")
        body["messages"] = [{"role": "user", "content": prompt}]
    if any(body.get(field, 1) != 1 for field in ("n", "n_cmpl")):
        raise RequestError("n", "a line has one answer; for more, repeat the line")
    if not isinstance(system := body.pop("system", system), str):
        raise RequestError("system", "it must be text")
    match body["messages"]:
        case [{"role": role}, *_] if system and role not in ("system", "developer"):
            body["messages"] = [{"role": "system", "content": system}, *body["messages"]]
    return body


def _parse(text: str) -> Json:
    try:
        request = json.loads(text)
        json.dumps(request, allow_nan=False)
    except json.JSONDecodeError as error:
        raise RequestError("input", f"broken JSON at column {error.colno}: {error.msg}") from None
    except (ValueError, RecursionError):
        raise RequestError("input", "it nests too deep, or has a number that JSON cannot hold") from None
    if not isinstance(request, dict):
        raise RequestError("input", "it must be a JSON object, with `prompt` or `messages`")
    return request


@dataclass(frozen=True)
class Prompts:
    """Reads the input a line at a time. Blank lines are passed over."""

    path: Path | None  # None is standard input
    system: str  # for a line that has no system prompt of its own
    defaults: Json  # the request fields that flags gave

    @property
    def name(self) -> str:
        return str(self.path or "standard input")

    def count(self) -> int | None:
        """Count the prompts, unless they come through a pipe."""
        return sum(map(bool, read_each_line(self.path))) if self.path and self.path.is_file() else None

    def _is_json(self, first_line: str) -> bool:
        is_named_so = self.path is not None and self.path.suffix.lower() in _JSON_SUFFIXES
        if first_line in ("[", "{") or re.match(r'\[\s*\{\s*"', first_line):
            problem = "each request must be on a line of its own; `jq -c '.[]'` does that for a JSON array"
            raise GgtoolError(f"{self.name}: {problem}")
        return is_named_so or bool(_LOOKS_LIKE_REQUEST.match(first_line))

    def __iter__(self) -> Iterator[Line]:
        is_json = None
        for number, line in enumerate(read_each_line(self.path), 1):
            if not line:
                continue
            request: Json = {}
            try:
                if isinstance(line, RequestError):
                    raise line
                is_json = self._is_json(line) if is_json is None else is_json
                request = _parse(line) if is_json else {"prompt": line}
                body: Json | RequestError = _chat_body(request, self.system)
            except RequestError as error:
                body = error
            own_id = number if request.get("id") is None else request["id"]
            hashed = [own_id, line if isinstance(line, str) else None, self.system, sorted(self.defaults.items())]
            digest = hashlib.sha256(json.dumps(hashed).encode())
            yield Label(number, own_id, f"{HASH_VERSION}:{digest.hexdigest()[:16]}"), body
