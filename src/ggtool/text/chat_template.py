"""Render a conversation with the model's own Jinja template. It comes from a file, so it runs in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import chain, zip_longest
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ggtool.errors import RequestError
from ggtool.text.history import (
    RESULT_CLOSE,
    RESULT_OPEN,
    Message,
    with_one_leading_system,
    with_query,
    with_tools_as_text,
    without_billing_header,
)
from ggtool.text.reasoning import OPEN
from ggtool.text.tokenizer import Tokenizer
from ggtool.text.tools import BARE_JSON, TAGGED_JSON, XML, CallSyntax, Tool, past_call

_USER = {"role": "user", "content": "a"}
_LATE_SYSTEM = f"{RESULT_OPEN}\udffe{RESULT_CLOSE}"  # a lone surrogate is in no valid input
# Qwen's template knows low, medium and xhigh, and raises on any other word.
_EFFORTS = {"minimal": "low", "high": "xhigh", "max": "xhigh"}


@dataclass(frozen=True)
class ChatPrompt:
    text: str  # with the marks of `Tokenizer.as_text`
    tokenizer: Tokenizer
    is_continued: bool = False  # it ends inside an answer

    @cached_property
    def tokens(self) -> list[int]:
        return self.tokenizer.encode(self.text, add_bos=True)

    @property
    def starts_in_thought(self) -> bool:
        return self.text.rstrip().endswith(OPEN)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, this sorts no keys and escapes no HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def compile_template(source: str) -> Template:
    if not source.strip():
        raise TemplateError("it is empty")
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {
        "raise_exception": _raise_exception,
        "strftime_now": lambda layout: datetime.now().strftime(layout),
    }
    return environment.from_string(source)


def template_effort(word: str) -> str:
    return _EFFORTS.get(word, word)


def _with_known_effort(variables: Mapping[str, Any]) -> dict[str, Any]:
    others = dict(variables)
    effort = str(others.pop("reasoning_effort", None) or "medium")
    if effort == "none":
        return others | {"reasoning_effort": "low", "enable_thinking": False}
    return others if effort == "default" else others | {"reasoning_effort": template_effort(effort)}


class ChatTemplate:
    def __init__(self, source: str | None, tokenizer: Tokenizer) -> None:
        self.source = source
        self._tokenizer = tokenizer

    @cached_property
    def _template(self) -> Template:
        if not self.source:
            raise TemplateError("the model file has none; pass --chat-template-file, or use a plain completion")
        return compile_template(self.source)

    def _as_text(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._as_text, value))
        return self._tokenizer.as_text(value) if isinstance(value, str) else value

    def _render(self, messages: Sequence[Message], variables: Mapping[str, Any], tools: Sequence[Tool]) -> str:
        tokenizer = self._tokenizer
        context = self._as_text(dict(variables) | ({"tools": [tool.for_template() for tool in tools]} if tools else {}))
        context |= {"bos_token": tokenizer.text_of(tokenizer.bos), "eos_token": tokenizer.text_of(tokenizer.eos)}
        context |= {"messages": self._as_text(list(messages)), "add_generation_prompt": True}
        try:
            return self._template.render(context)
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError("messages", f"the chat template refused them: {error}") from None

    def _probe(self, *messages: Message, tools: Sequence[Tool] = ()) -> str:
        """What a template can do is found by trying it. A refusal gives no text."""
        try:
            return self._render(messages, {}, tools)
        except RequestError:
            return ""

    @cached_property
    def own_call_syntax(self) -> CallSyntax | None:
        call = {"role": "assistant", "content": "", "tool_calls": [past_call("probe", {"a": "b"}, "c")]}
        result = {"role": "tool", "content": "d", "tool_call_id": "c"}
        text = self._probe(_USER, call, result, tools=[Tool("", "probe", "e", {"type": "object", "properties": {}})])
        return next((syntax for syntax in (XML, TAGGED_JSON, BARE_JSON) if syntax.header("probe") in text), None)

    @property
    def call_syntax(self) -> CallSyntax:
        return self.own_call_syntax or TAGGED_JSON

    @cached_property
    def _takes_late_system(self) -> bool:
        text = self._probe(_USER, {"role": "assistant", "content": "[1]"}, {"role": "system", "content": "[2]"}, _USER)
        return "[2]" in text.partition("[1]")[2]

    @cached_property
    def _needs_query(self) -> bool:
        return not self._probe({"role": "system", "content": "a"})

    def _render_history(self, history: list[Message], variables: Mapping[str, Any], tools: Sequence[Tool]) -> str:
        history = with_query(without_billing_header(history), self._needs_query)
        if not self.own_call_syntax and (tools or any("tool_calls" in message for message in history)):
            history, tools = with_tools_as_text(history, tools), ()
        if self._takes_late_system:
            return self._render(history, variables, tools)
        # A late system message becomes a user's turn. It is rendered in the guise of a tool result, because a
        # template may drop the thoughts before the last real query, which would change the cached prefix.
        history, texts = with_one_leading_system(history), []
        for index, message in enumerate(history):
            if index and message["role"] == "system":
                history[index] = {"role": "user", "content": _LATE_SYSTEM}
                texts.append(self._as_text(message["content"].strip()))
        pieces = self._render(history, variables, tools).split(_LATE_SYSTEM)
        return "".join(chain.from_iterable(zip_longest(pieces, texts, fillvalue="")))

    def prompt(
        self, messages: Sequence[Message], variables: Mapping[str, Any], tools: Sequence[Tool] = ()
    ) -> ChatPrompt:
        """Only the template can write control tokens. A final assistant message is continued."""
        history, context = list(messages), _with_known_effort(variables)
        is_continued = history[-1]["role"] == "assistant" and "tool_calls" not in history[-1]
        continued = self._as_text(history.pop()["content"]) if is_continued else ""
        if continued:
            context["enable_thinking"] = False
        return self.prompt_of(self._render_history(history, context, tools) + continued, bool(continued))

    def prompt_of(self, text: str, is_continued: bool = False) -> ChatPrompt:
        return ChatPrompt(text, self._tokenizer, is_continued)
