"""Seeded requests over every API, and the words of their replies, for comparing one server with another."""

import json
import random
import time
from typing import Any

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "maxLength": 12}}, "required": ["a"]}
TOOLS = {
    CHAT: {"tools": [{"function": {"name": "f", "parameters": SCHEMA}}], "tool_choice": "required"},
    MESSAGES: {"tools": [{"name": "f", "input_schema": SCHEMA}], "tool_choice": {"type": "any"}},
    RESPONSES: {"tools": [{"type": "function", "name": "f", "parameters": SCHEMA}], "tool_choice": "required"},
}
# The fields in which any of the APIs carries the model's words, or says why they ended.
WORDS = {"content", "text", "delta", "arguments", "partial_json", "a", "finish_reason", "stop_reason", "stop_type"}
Case = tuple[str, dict[str, Any]]


def make_case(index: int) -> Case:
    """Prompts share their starts, so that slots and the prompt cache are always changing hands."""
    rng = random.Random(index)
    start = random.Random(rng.randrange(20)).choices(["river ", "mill ", "north ", "19 "], k=rng.randrange(5, 120))
    text = "".join(start) + str(index)
    path = rng.choice([CHAT, MESSAGES, RESPONSES, "/v1/completions", "/completion"])
    messages = [{"role": "user", "content": text}]
    body = {"input": text} if path == RESPONSES else {"messages": messages} if path in TOOLS else {"prompt": text}
    extras = [{}, {"stop": ["e"]}, {"json_schema": SCHEMA}, {"grammar": "root ::= [a-z ]+"}, TOOLS.get(path, {})]
    return path, body | rng.choice(extras) | {"max_tokens": rng.randrange(8, 80), "stream": rng.random() < 0.5}


def words_in(value: object, key: str = "") -> list[str]:
    if isinstance(value, dict):
        return [word for name, item in value.items() for word in words_in(item, name)]
    if isinstance(value, list):
        return [word for item in value for word in words_in(item)]
    return [value] if key in WORDS and isinstance(value, str) else []


def ask(http, case: Case, outcomes: list[str], is_dropped: bool = False) -> list[str] | None:
    """Return the reply's words, and add to `outcomes` how each attempt went."""
    path, body = case
    if is_dropped:
        body = body | {"stream": True, "max_tokens": 2000, "timings_per_token": True}
    for _ in range(10_000):
        with http.stream("POST", path, json=body) as response:
            if response.status_code == 503 and response.headers["Retry-After"] and b"queue" in response.read():
                outcomes.append("queue full")
            elif response.status_code != 200:
                return outcomes.append(f"error {response.status_code}")
            elif is_dropped:
                next(line for line in response.iter_lines() if '"timings"' in line)  # it has begun to run
                return outcomes.append("dropped")
            else:
                lines = response.read().splitlines()
                messages = [json.loads(line.removeprefix(b"data: ")) for line in lines if line.endswith(b"}")]
                has_failed = messages[-1].get("error") or "failed" in messages[-1].get("type", "")
                outcomes.append("error in a stream" if has_failed else "answered")
                return words_in(messages)
        time.sleep(0.1)
    raise AssertionError("the queue stayed full")
