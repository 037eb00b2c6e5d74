"""Mixed requests from many clients, a tenth of them dropped midway, each compared with the reply it gets alone.

    python benchmarks/server_soak.py

It runs the tiny grafted ternary model, and exits 1 on a different reply or on any error but a full queue's.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
from serving import post, server

from ggtool.rewrite.graft.job import graft

DATA = Path(__file__).parents[1] / "tests/data"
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


def ask(port: int, case: Case, outcomes: list[str], is_dropped: bool = False) -> list[str] | None:
    path, body = case
    if is_dropped:
        body = body | {"stream": True, "max_tokens": 2000, "timings_per_token": True}
    for _ in range(10_000):
        with post(port, path, body) as response:
            if response.status == 503 and response.headers["Retry-After"] and b"queue" in response.read():
                outcomes.append("queue full")
            elif response.status != 200:
                outcomes.append(f"error {response.status}")
                return None
            elif is_dropped:
                next(line for line in response if b'"timings"' in line)  # it has begun to run
                outcomes.append("dropped")
                return None
            else:
                lines = [line[6:] for line in response if line.startswith(b"data: {")] if body["stream"] else []
                messages = list(map(json.loads, lines or [response.read()]))
                has_failed = ("error" in messages[-1] and messages[-1]["error"]) or "failed" in messages[-1].get(
                    "type", ""
                )
                outcomes.append("error in a stream" if has_failed else "answered")
                return words_in(messages)
        time.sleep(0.1)
    sys.exit("the queue stayed full")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=16)
    options = parser.parse_args()
    cases, outcomes, resident = list(map(make_case, range(options.requests))), [], {}
    with tempfile.TemporaryDirectory() as folder:
        graft(DATA / "bonsai-tiny.gguf", DATA / "bonsai-tiny-head.gguf", path := Path(folder) / "model.gguf")
        flags = ["-m", path, "--backend", "cpu", "-t", 1, "--temp", 0]
        with server(*flags, "-np", 4, "--max-queue", 10, "--cache-ram", 16) as (port, pid):

            def run(index: int) -> list[str] | None:
                resident[index] = psutil.Process(pid).memory_info().rss
                return ask(port, cases[index], outcomes, is_dropped=index % 10 == 9)

            with ThreadPoolExecutor(options.clients) as pool:
                replies = list(pool.map(run, range(len(cases))))
        with server(*flags, "--spec-type", "none") as (port, _):
            n_different = sum(
                reply != ask(port, (path, body | {"cache_prompt": False}), [])
                for (path, body), reply in zip(cases, replies, strict=True)
                if reply is not None
            )
    print(dict(Counter(outcomes)), f"{n_different} differ from the reply alone")
    marks = [tenth * (len(cases) - 1) // 10 for tenth in range(11)]
    print("resident MiB at each tenth:", *(resident[index] >> 20 for index in marks))
    sys.exit(bool(n_different) or any(outcome.startswith("error") for outcome in outcomes))


if __name__ == "__main__":
    main()
