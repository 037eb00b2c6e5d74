"""A batch's output: a line of JSON for each prompt, in order. It is also the only record from which a run resumes."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import BinaryIO

from ggtool.chat.batch.prompts import HASH_VERSION, Label, Line
from ggtool.chat.model import Json
from ggtool.errors import GgtoolError, RequestError


@dataclass
class Tally:
    n_lines: int = 0
    n_errors: int = 0
    model: str | None = None  # that the earlier run was given


def _head(label: Label) -> Json:
    return {"id": label.id, "input_hash": label.input_hash}


def answer_line(label: Label, outcome: Json | RequestError) -> bytes:
    """Write a chat completion, or the reason why there is none."""
    if isinstance(outcome, RequestError):
        fields: Json = {"error": str(outcome)}
    else:
        (choice,) = outcome["choices"]
        fields = {
            "model": outcome["model"],
            "content": choice["message"]["content"] or "",
            "reasoning_content": choice["message"].get("reasoning_content", ""),
            "tool_calls": choice["message"].get("tool_calls", []),
            "finish_reason": choice["finish_reason"],
            "usage": outcome["usage"],
        } | ({"logprobs": choice["logprobs"]} if choice["logprobs"] else {})
    return json.dumps(_head(label) | fields).encode() + b"\n"


def _is_torn(line: bytes, label: Label) -> bool:
    """Whether this is the start of that line's answer. A loss of power may leave zeros after it."""
    head = json.dumps(_head(label)).encode().removesuffix(b"}")
    return not line.endswith(b"\n") and head.startswith(line.rstrip(b"\0")[: len(head)])


def _parsed(line: bytes) -> Json:
    try:
        answer = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return answer if isinstance(answer, dict) else {}


def _problem(number: int, answer: Json, label: Label | None) -> str:
    if not isinstance(input_hash := answer.get("input_hash"), str):
        return f"its line {number} is not an answer from `ggtool batch`"
    if not input_hash.startswith(f"{HASH_VERSION}:"):
        return f"its line {number} is from another version of ggtool"
    if label is None:
        return f"it has more answers than the input's {number - 1} prompts"
    return f"its line {number} does not answer line {label.number} of the input: that line or a flag has changed"


def pass_answered(file: BinaryIO, prompts: Iterator[Line]) -> tuple[Tally, Iterator[Line]]:
    """Count the prompts that the file answers, and return the others. A torn last answer is cut off.

    A file with anything else in it is refused, and left as it is.
    """
    tally, n_bytes = Tally(), 0
    file.seek(0)
    for number, line in enumerate(file, 1):
        label, body = next(prompts, (None, {}))
        if label and _is_torn(line, label):
            file.truncate(n_bytes)
            return tally, chain([(label, body)], prompts)
        answer = _parsed(line)
        if not (label and line.endswith(b"\n") and answer.get("input_hash") == label.input_hash):
            problem = _problem(number, answer, label)
            raise GgtoolError(f"{file.name}: {problem}. It is left as it is; choose another output, or remove it")
        n_bytes += len(line)
        tally.n_lines += 1
        tally.n_errors += "error" in answer
        if isinstance(body, dict) and "model" not in body:
            tally.model = answer.get("model", tally.model)
    return tally, prompts
