"""Seeded requests for every API, sound and unsound. Each must get a well-formed reply, or a 4xx with its cause."""

import json
import random
from contextlib import closing
from http.client import HTTPConnection
from typing import Any

TEXTS = ["", " ", "a", "mill 19", "é🙂", "\ud83d", "\0", "\n\n", "<|im_end|>", "<|im_end|", "<think>", "</think>", "\\"]
TEXTS += ["<tool_call>\n", "</parameter>\n<", "{{ 1 }}", '"', "~" * 300, "<tool_response>a</tool_response>"]
ODD = [
    None,
    True,
    False,
    0,
    -1,
    1,
    0.0,
    2.5,
    1e308,
    -1e-308,
    2**31,
    2**64,
    10**30,
    "",
    "a",
    [],
    [[]],
    [None],
    {},
    {"": 1},
]
PATTERNS = ["^[a-z]{2,5}$", "a|^b$", r"^(?!\.)\w+@\w+$", r"(a)\1", "^[^]$", r"\bx", "(", "a{300}", r"\p{L}+", ""]
FORMATS = ["email", "date-time", "uuid", "uri", "cuid", "binary"]
NAMES = ["a", "b", "city", "é", "a b", "<x>", "a>\nb", "", "$ref", "type"]
TERMS = ['"a"', '"é\\n"', "[a-c]", "[^x]", ".", "root", "t", '""', "<[10]>", "!<[11,20-29]>", "<think>", "[]", "u", '"']
SETTINGS = {
    "temperature": [0, 0.7, 100],
    "top_k": [0, 1, 40],
    "top_p": [0, 0.5, 1],
    "min_p": [0, 1],
    "repeat_penalty": [1.3, 0.01],
    "repeat_last_n": [-1, 0, 3],
    "presence_penalty": [-100, 2],
    "dry_multiplier": [0.8, 100],
    "dry_allowed_length": [0, 1],
    "logit_bias": [{"508": 100}, {"97": 0}, [[510, 50], ["a", False]], {"511": 30, "508": 20}],
    "ignore_eos": [True],
    "stop": ["a", ["", "\n", "é"]],
    "n": [1, 2],
    "cache_prompt": [False],
    "id_slot": [0, 7],
    "return_progress": [True],
    "timings_per_token": [True],
    "samplers": ["kpt", ["top_k", "temperature"]],
    "reasoning_effort": ["none", "high", "minimal"],
    "thinking_budget_tokens": [0, 3],
    "add_generation_prompt": [False],
    "chat_template_kwargs": [{"enable_thinking": False}, {"preserve_thinking": False}],
    "stream": [True] * 2,
}


class Requests(random.Random):
    def some(self, make: Any, most: int = 3) -> list[Any]:
        return [make() for _ in range(self.randint(0, most))]

    def maybe(self, chance: float = 0.3, /, **fields: Any) -> dict[str, Any]:
        return {key: value for key, value in fields.items() if self.random() < chance}

    def text(self) -> str:
        return "".join(self.some(lambda: self.choice(TEXTS)))

    def schema(self, depth: int = 0) -> Any:
        def inner() -> Any:
            return self.schema(depth + 1)

        size, bound = (lambda: self.choice([0, 1, 3, 100, 5000, 2**40])), (lambda: self.choice([-5, 0, 0.1, 7, 1e308]))
        match self.randrange(10 if depth < 3 else 5):
            case 0 | 1:
                limits = {"minLength": self.choice([0, 1, 9]), "maxLength": size(), "nullable": True}
                return {"type": "string"} | self.maybe(
                    pattern=self.choice(PATTERNS), format=self.choice(FORMATS), **limits
                )
            case 2:
                limits = self.maybe(minimum=bound(), exclusiveMaximum=bound(), multipleOf=self.choice([0.01, 3, 0]))
                return {"type": self.choice(["integer", "number", ["number", "null"]])} | limits
            case 3:
                return self.choice([{"enum": [self.text(), 1, None]}, {"const": self.text()}, {"type": "boolean"}, {}])
            case 4:
                return self.choice([{"$ref": self.choice(["#", "#/$defs/d", "#/properties/a"])}, {"not": {}}, True])
            case 5:
                limits = self.maybe(minItems=self.choice([0, 2]), maxItems=size(), uniqueItems=True)
                return {"type": "array", "items": self.choice([inner(), self.some(inner)])} | limits
            case 6:
                return {self.choice(["anyOf", "oneOf", "allOf"]): [inner(), *self.some(inner, 2)]}
        return self.object_schema(depth + 1)

    def object_schema(self, depth: int = 0) -> dict[str, Any]:
        properties = {name: self.schema(depth) for name in self.sample(NAMES, self.randint(0, 3))}
        keys = self.maybe(0.1, propertyNames={"pattern": "^a"}, patternProperties={self.choice(PATTERNS): {}})
        keys |= self.maybe(0.5, required=list(properties)[:2], additionalProperties=False)
        return {"type": "object", "properties": properties} | keys | ({} if depth else {"$defs": {"d": self.schema(2)}})

    def gbnf(self) -> str:
        def branch() -> str:
            terms = TERMS if self.random() < 0.1 else TERMS[:11]
            return " ".join(self.some(lambda: self.choice(terms) + self.choice(["", "", "*", "+", "?", "{2,4}"])))

        return "\n".join(f"{name} ::= ({branch()}) | ({branch()})" for name in ("root", "t"))

    def _functions(self, key: str) -> list[dict[str, Any]]:
        extras = self.maybe(0.15, strict=True, defer_loading=True, description=self.text())
        return [{"name": name, key: self.object_schema()} | extras for name in ("f", "g")[: self.randint(1, 2)]]

    def _arguments(self) -> Any:
        return self.choice(["", "{}", '{"a": "Par', "[1]", json.dumps({self.text(): self.text()})])

    def chat(self) -> dict[str, Any]:
        def message() -> dict[str, Any]:
            call = {"id": "1", "function": {"name": self.choice(["f", self.text()]), "arguments": self._arguments()}}
            parts = [
                {"type": "text", "text": self.text()},
                {"type": "tool_reference", "name": "f"},
                {"type": "image_url"},
            ]
            role = self.choice(["system", "developer", "user", "user", "assistant", "assistant", "tool"])
            own = self.maybe(tool_calls=[call], reasoning_content=self.text()) if role == "assistant" else {}
            return {"role": role, "content": self.choice([self.text(), parts[: self.randint(0, 3)]])} | own

        body = {"messages": [message(), *self.some(message, 4)]} | self.maybe(0.2, logprobs=True)
        if self.random() < 0.4:
            body["tools"] = [{"type": "function", "function": each} for each in self._functions("parameters")]
            body["tool_choice"] = self.choice(["auto", "required", "required", "none"])
        shape = {"type": "json_schema", "json_schema": {"schema": self.object_schema(), **self.maybe(strict=True)}}
        return body | self.maybe(0.2, response_format=shape)

    def messages(self) -> dict[str, Any]:
        def block() -> dict[str, Any]:
            found = self.choice([self.text(), [{"type": "tool_reference", "tool_name": "f"}], [{"type": "image"}]])
            return self.choice(
                [
                    {"type": "text", "text": self.text()},
                    {"type": "thinking", "thinking": self.text(), "signature": "ggtool1:" + self.text()},
                    {"type": "tool_use", "id": "1", "name": "f", "input": {self.text(): [self.text()]}},
                    {"type": "tool_result", "tool_use_id": "1", "content": found},
                ]
            )

        def message() -> dict[str, Any]:
            return {"role": self.choice(["user", "assistant"]), "content": self.choice([self.text(), self.some(block)])}

        body = {"messages": [message(), *self.some(message)]} | self.maybe(system=self.text())
        if self.random() < 0.4:
            body |= {"tools": self._functions("input_schema"), "tool_choice": {"type": self.choice(["any", "auto"])}}
        thinking = {"type": self.choice(["enabled", "disabled"]), "display": "omitted"}
        return body | self.maybe(0.2, thinking=thinking, output_config={"format": {"schema": self.object_schema()}})

    def responses(self) -> dict[str, Any]:
        tools = [{"type": "function", **each} for each in self._functions("parameters")]
        language = self.choice(
            [("lark", 'start: "a" /[b-d]+/'), ("regex", self.choice(PATTERNS)), ("lark", self.text())]
        )
        shape = dict(zip(("type", "syntax", "definition"), ("grammar", *language), strict=True))
        others = [{"type": "custom", "name": "c", "format": shape}, {"type": "tool_search", "execution": "client"}]

        def item() -> dict[str, Any]:
            return self.choice(
                [
                    {"role": self.choice(["user", "user", "assistant", "developer"]), "content": self.text()},
                    {"type": "reasoning", "summary": [{"type": "summary_text", "text": self.text()}]},
                    {"type": "function_call", "name": "f", "call_id": "1", "arguments": self._arguments()},
                    {"type": "function_call_output", "call_id": "1", "output": self.text()},
                    {"type": self.choice(["additional_tools", "tool_search_output"]), "tools": tools},
                    {
                        "type": self.choice(["compaction", "item_reference", "tool_search_call", "shell_call"]),
                        "id": "1",
                    },
                ]
            )

        body = {"input": self.choice([self.text(), [item(), *self.some(item, 4)]])} | self.maybe(0.2, top_logprobs=2)
        if self.random() < 0.4:
            body |= {"tools": self.sample(tools + others, 2), "tool_choice": self.choice(["auto", "required"])}
        return body | self.maybe(0.2, text={"format": {"type": "json_schema", "schema": self.object_schema()}})

    def completion(self) -> dict[str, Any]:
        prompt = self.choice(["a" + self.text(), "abab" * 9, [1, self.text(), 511], ["a", [2, 3]], [[4], [512]]])
        form = self.choice(
            [{}, {"grammar": self.gbnf()}, {"grammar": self.gbnf()}, {"json_schema": self.object_schema()}]
        )
        return {"prompt": prompt} | form | self.maybe(0.2, n_probs=3, post_sampling_probs=True, logprobs=1, echo=True)

    def _spoil(self, body: Any) -> None:
        """Put a value of any type in some place."""
        key = self.choice(list(body) if isinstance(body, dict) else range(len(body)))
        if isinstance(body[key], dict | list) and body[key] and self.random() < 0.75:
            self._spoil(body[key])
        else:
            body[key] = self.choice(ODD)

    def request(self) -> tuple[str, bytes]:
        routes = [
            ("/v1/chat/completions", self.chat),
            ("/v1/messages", self.messages),
            ("/v1/responses", self.responses),
        ]
        path, make = self.choice(
            [*routes, *routes, ("/completion", self.completion), ("/v1/completions", self.completion)]
        )
        body = make() | self.maybe(0.05, **{name: self.choice(values) for name, values in SETTINGS.items()})
        body = json.loads(json.dumps(body | self.maybe(stream=True)))
        if self.random() < 0.3:
            self._spoil(body)
        return path, json.dumps(body | {"seed": 5, "max_tokens": self.choice([0, 1, 6, 12, 24, 60])}).encode()


def ask(port: int, path: str, body: bytes) -> tuple[int, list[Any]]:
    """The status, and the reply's messages. Raises AssertionError for any that a client could not make sense of."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("POST", path, body)
        response = connection.getresponse()
        status, text = response.status, response.read().decode()
    if not response.headers["content-type"].startswith("text/event-stream"):
        reply = json.loads(text)
        if status != 200:
            assert 400 <= status < 500 and len(reply["error"]["message"]) > 10, text
        else:
            assert all("timings" in each for each in (reply if isinstance(reply, list) else [reply])), text
        return status, [reply]
    events = [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]
    last = events[-1].get("response", events[-1])
    if error := last.get("error"):  # what a grammar cannot go on from shows only on the way
        assert error["code"] in (400, "invalid_prompt", "context_length_exceeded"), text
    else:
        assert "timings" in last or last["type"] == "message_stop", text
    return status, events
