"""Render a conversation with the model's own Jinja template. It comes from a file, so it runs in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from itertools import chain, zip_longest
from typing import Any, ClassVar, Literal, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ggtool.errors import RequestError, shortened
from ggtool.formats.images import Picture
from ggtool.text import image_marks
from ggtool.text.history import (
    RESULT_CLOSE,
    RESULT_OPEN,
    Message,
    alternating,
    with_one_leading_system,
    with_query,
    with_thought_apart,
    with_tools_as_text,
    without_billing_header,
)
from ggtool.text.reasoning import CLOSE, OPEN, THOUGHT_END
from ggtool.text.tokenizer import Tokenizer
from ggtool.text.tools import BARE_JSON, TAGGED_JSON, XML, CallSyntax, Tool, past_call

NAMED_TEMPLATES = {
    "chatml": r"{% for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\n' ~ m.content ~ '<|im_end|>\n' }}{% endfor %}"
    r"{{ '<|im_start|>assistant\n' if add_generation_prompt }}",
    "llama3": r"{% macro head(role) %}{{ '<|start_header_id|>' ~ role ~ '<|end_header_id|>\n\n' }}{% endmacro %}"
    r"{% for m in messages %}{{ head(m.role) ~ m.content | trim ~ '<|eot_id|>' }}{% endfor %}"
    r"{{ head('assistant') if add_generation_prompt }}",
}
_USER = {"role": "user", "content": "a"}
_NO_INPUT = {"type": "object", "properties": {}}
_LATE_SYSTEM = f"{RESULT_OPEN}\udffe{RESULT_CLOSE}"  # a lone surrogate is in no valid input
# Qwen's template knows low, medium and xhigh, and raises on any other word.
_EFFORTS = {"minimal": "low", "high": "xhigh", "max": "xhigh"}
_STAND_INS = {"low": ("minimal", "medium"), "medium": ("high", "low"), "xhigh": ("high", "max", "medium")}

# What follows the messages: by `auto`, a final assistant message is continued, and any other is answered.
Ending = Literal["auto", "new_turn", "none"]


@dataclass(frozen=True)
class ChatPrompt:
    text: str  # with the marks of `Tokenizer.as_text`
    tokenizer: Tokenizer
    continues: Literal["thought", "answer"] | None = None  # of a final assistant message
    pictures: Sequence[Picture] = ()  # that the marks of `image_marks` in the text refer to

    @cached_property
    def tokens(self) -> list[int]:
        return image_marks.encode(self.tokenizer, self.text, self.pictures)

    @property
    def images(self) -> list[Picture]:
        """The pictures in the order in which the template placed them."""
        return [self.pictures[index] for index in image_marks.marked_in(self.text)]

    @property
    def starts_in_thought(self) -> bool:
        return self.continues == "thought" if self.continues else self.text.rstrip().endswith(OPEN)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Encode JSON for the `tojson` filter. Unlike Jinja's own, this sorts no keys and escapes no HTML."""
    text = json.dumps(value, ensure_ascii=ensure_ascii, **options)
    return Tokenizer.with_marks_unescaped(text) if ensure_ascii else text


class _GenerationTag(Extension):
    """The `{% generation %}` tag, which marks text for training and changes no prompt."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def compile_template(source: str) -> Template:
    if not source.strip():
        raise TemplateError("it is empty")
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {
        "raise_exception": _raise_exception,
        "strftime_now": lambda layout: datetime.now().strftime(layout),
    }
    return environment.from_string(source)


def template_effort(word: str) -> str:
    return _EFFORTS.get(word, word)


class ChatTemplate:
    def __init__(self, source: str | None, tokenizer: Tokenizer) -> None:
        self.source = source
        self._tokenizer = tokenizer
        self._known_efforts: dict[str, str | None] = {}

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
        tokenizer, now = self._tokenizer, datetime.now()
        context = {"add_generation_prompt": True, "date_string": f"{now:%d %b %Y}", "datetime": f"{now:%b %d %Y}"}
        context |= self._as_text(
            dict(variables) | ({"tools": [tool.for_template() for tool in tools]} if tools else {})
        )
        context |= {"bos_token": tokenizer.text_of(tokenizer.bos), "eos_token": tokenizer.text_of(tokenizer.eos)}
        try:
            return self._template.render(context | {"messages": self._as_text(list(messages))})
        except Exception as error:  # a template is a program, and can fail in any way
            problem = tokenizer.unmarked(shortened(str(error), 400)).encode(errors="replace").decode()
            raise RequestError("messages", f"the chat template refused them: {problem}") from None

    def _try(self, messages: Sequence[Message], variables: Mapping[str, Any], tools: Sequence[Tool] = ()) -> str:
        """Render messages to find out what the template can do. A refusal gives an empty text."""
        try:
            return self._render(messages, variables, tools)
        except RequestError:
            return ""

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        """The default variables: thinking is on, as in llama-server, and some templates need an empty list of tools."""
        extras: list[dict[str, Any]] = [{}, {"tools": []}, {"functions": "[]"}]
        choices = [{"enable_thinking": True} | extra for extra in extras]
        return next((choice for choice in choices if self._try([_USER], choice)), choices[0])

    def _probe(self, *messages: Message, tools: Sequence[Tool] = ()) -> str:
        return self._try(messages, self._defaults, tools)

    def _known_effort(self, word: str) -> str | None:
        """Return the nearest effort that the template takes, if any. A word that is not ours is passed on as it is."""
        if word in _STAND_INS and word not in self._known_efforts:
            asked = (self._defaults | {"reasoning_effort": each} for each in (word, *_STAND_INS[word]))
            self._known_efforts[word] = next(
                (each["reasoning_effort"] for each in asked if self._try([_USER], each)), None
            )
        return self._known_efforts.get(word, word)

    def _context(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        context = self._defaults | dict(variables)
        context.pop("add_generation_prompt", None)
        effort = str(context.pop("reasoning_effort", None) or "medium")
        if effort == "none":
            effort, context["enable_thinking"] = "low", False
        known = None if effort == "default" else self._known_effort(template_effort(effort))
        return context | {"reasoning_effort": known} if known else context

    @cached_property
    def own_call_syntax(self) -> CallSyntax | None:
        call = {"role": "assistant", "content": "", "tool_calls": [past_call("probe", {"a": "b"}, "c")]}
        result = {"role": "tool", "content": "d", "tool_call_id": "c"}
        text = self._probe(_USER, call, result, tools=[Tool("", "probe", "e", _NO_INPUT)])
        return next((syntax for syntax in (XML, TAGGED_JSON, BARE_JSON) if syntax.header("probe") in text), None)

    @property
    def call_syntax(self) -> CallSyntax:
        return self.own_call_syntax or TAGGED_JSON

    @cached_property
    def _takes_late_system(self) -> bool:
        text = self._probe(_USER, {"role": "assistant", "content": "[1]"}, {"role": "system", "content": "[2]"}, _USER)
        return "[2]" in text.partition("[1]")[2]

    @cached_property
    def _shows_system(self) -> bool:
        return "[2]" in self._probe({"role": "system", "content": "[2]"}, _USER)

    @cached_property
    def _needs_query(self) -> bool:
        return not self._probe({"role": "system", "content": "a"})

    def _render_history(self, history: list[Message], variables: Mapping[str, Any], tools: Sequence[Tool]) -> str:
        history = with_query(without_billing_header(history), self._needs_query)
        if not self.own_call_syntax and (tools or any("tool_calls" in message for message in history)):
            history, tools = with_tools_as_text(history, tools), ()
        if not self._shows_system and any(message["role"] == "system" for message in history):
            history = alternating(history)
        try:
            return self._render_with_system(history, variables, tools)
        except RequestError:
            # Some templates demand a field that may be empty, or turns that alternate.
            history = [{"reasoning_content": ""} | each if each["role"] == "assistant" else each for each in history]
            tools = [replace(t, description=t.description or "", parameters=t.parameters or _NO_INPUT) for t in tools]
            for reshaped in (history, alternating(history)):
                with suppress(RequestError):
                    return self._render_with_system(reshaped, variables, tools)
            raise

    def _render_with_system(self, history: list[Message], variables: Mapping[str, Any], tools: Sequence[Tool]) -> str:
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
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        tools: Sequence[Tool] = (),
        ending: Ending = "auto",
    ) -> ChatPrompt:
        """Render a conversation. Only the template can write control tokens."""
        history, context = list(map(with_thought_apart, messages)), self._context(variables)
        thought, answer, has_thought_ended = "", "", False
        if ending == "none":
            text = self._render_history(history, context | {"add_generation_prompt": False}, tools)
            return ChatPrompt(text, self._tokenizer)
        if ending == "auto" and history[-1]["role"] == "assistant" and "tool_calls" not in history[-1]:
            last = history.pop()
            thought, answer = self._as_text([last.get("reasoning_content", "").lstrip(), last["content"]])
            has_thought_ended = bool(answer) or CLOSE in messages[-1]["content"]
        if thought or has_thought_ended:
            context["enable_thinking"] = bool(thought)
        text = self._render_history(history, context, tools)
        is_open = text.rstrip().endswith(OPEN)
        if thought:
            text += f"{OPEN}\n" * (not is_open) + (thought.rstrip() + THOUGHT_END if has_thought_ended else thought)
        elif is_open and context.get("enable_thinking") is False:  # the template has no such switch
            text += CLOSE
        if thought and not has_thought_ended:
            return ChatPrompt(text, self._tokenizer, "thought")
        return ChatPrompt(text + answer, self._tokenizer, "answer" if answer else None)
