"""Requests that cost far more to serve than to send."""

import time
from collections.abc import Iterator
from typing import Any

CHAT = "/v1/chat/completions"


def properties(count: int) -> dict[str, Any]:
    schema = {"type": "object", "properties": {f"{time.time_ns()}{i}": {"type": "string"} for i in range(count)}}
    return {"prompt": "a", "n_predict": 1, "json_schema": schema}  # new names each time, to miss every cache


def messages(count: int) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": ""}] * count, "max_tokens": 1}


def costly_inputs() -> Iterator[tuple[str, str, dict[str, Any]]]:
    short, endless = {"prompt": "a", "n_predict": 4}, {"prompt": "a", "ignore_eos": True, "stream": True}
    links = {f"d{i}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{i + 1}"}}} for i in range(1000)}
    yield (
        "1,000 chained references",
        "/completion",
        short | {"json_schema": {"$ref": "#/$defs/d0", "$defs": links | {"d1000": {}}}},
    )
    rules = "".join(f'r{i} ::= "a" r{i + 1}\n' for i in range(20_000))
    yield "20,000 chained rules", "/completion", short | {"grammar": f'root ::= r0\n{rules}r20000 ::= "a"'}
    ambiguous = 'root ::= t "\\x01"\nt ::= t t | [a-z ]'
    yield "an ambiguous grammar", "/completion", endless | {"grammar": ambiguous, "logit_bias": {"1": False}}
    yield "10,000 properties", "/completion", properties(10_000)
    yield "4 MB to tokenize, with pieces", "/tokenize", {"content": "mill 19 " * 500_000, "with_pieces": True}
    yield "512 probabilities a token, read late", "/completion", endless | {"n_probs": 512, "n_predict": 3000}
    yield "10 million token ids", "/completion", {"prompt": [1] * 10**7}
    yield "500,000 messages", CHAT, messages(500_000)
    yield "30 MB to count", "/v1/messages/count_tokens", {"messages": [{"role": "user", "content": "a b" * 10**7}]}
    yield (
        "256 long stop strings",
        "/completion",
        endless | {"stop": ["a" * 500 + f"{i:03}" + "a" * 500 for i in range(256)], "logit_bias": {"97": 100}},
    )
