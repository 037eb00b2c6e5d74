"""Render a conversation with the model's own Jinja template. It comes from a file, so it runs in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, Literal, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ggtool.errors import RequestError
from ggtool.text.reasoning import OPEN
from ggtool.text.tokenizer import Tokenizer

Message = dict[str, Any]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
# Qwen's template knows low, medium and xhigh, and raises on any other word.
_EFFORTS = {"minimal": "low", "high": "xhigh", "max": "xhigh"}


@dataclass(frozen=True)
class ChatPrompt:
    tokens: list[int]
    starts_in_thought: bool


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, this sorts no keys and escapes no HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _effort_variables(variables: Mapping[str, Any]) -> dict[str, Any]:
    effort = str(variables.get("reasoning_effort", "medium"))
    if effort == "none":
        return {"reasoning_effort": "low", "enable_thinking": False}
    return {"reasoning_effort": _EFFORTS.get(effort, effort)}


class ChatTemplate:
    def __init__(self, source: str | None, tokenizer: Tokenizer) -> None:
        self.source = source
        self._tokenizer = tokenizer

    @cached_property
    def _template(self) -> Template:
        if not self.source:
            raise TemplateError("the model file has none; use a plain completion")
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {
            "raise_exception": _raise_exception,
            "strftime_now": lambda layout: datetime.now().strftime(layout),
        }
        return environment.from_string(self.source)

    def _as_text(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._as_text, value))
        return self._tokenizer.as_text(value) if isinstance(value, str) else value

    def prompt(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> ChatPrompt:
        """Only the template can write control tokens. A final assistant message is continued."""
        tokenizer, history = self._tokenizer, self._as_text(list(messages))
        continued = history.pop()["content"] if history[-1]["role"] == "assistant" else ""
        context = self._as_text(dict(variables)) | _effort_variables(variables)
        if continued:
            context["enable_thinking"] = False
        context |= {"bos_token": tokenizer.text_of(tokenizer.bos), "eos_token": tokenizer.text_of(tokenizer.eos)}
        try:
            text = self._template.render(context | {"messages": history, "add_generation_prompt": True})
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError("messages", f"the chat template refused them: {error}") from None
        text += continued
        return ChatPrompt(tokenizer.encode(text, add_bos=True), text.rstrip().endswith(OPEN))
