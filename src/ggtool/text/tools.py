"""The tools that a model is offered, and the ways in which templates write a call."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic_core import from_json

from ggtool.errors import RequestError
from ggtool.text.schemas import Schema

RAW_INPUT = "input"  # the one parameter of a custom tool
PARAMETER_OPEN, PARAMETER_CLOSE = "<parameter=", "</parameter>\n"
_SURROGATES = re.compile(rb"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(u[dD][89a-fA-F][0-9a-fA-F]{2}))")


@dataclass(frozen=True)
class Tool:
    field: str  # where the request defined it
    name: str
    description: str | None = None
    parameters: Schema | None = None
    is_strict: bool = False  # a schema that cannot be enforced in full is refused
    is_custom: bool = False  # the client wants raw text, not JSON
    input_lark: str | None = None  # the grammar of a custom tool's text
    is_deferred: bool = False  # the prompt shows it only where a message refers to it

    def __post_init__(self) -> None:
        if not re.fullmatch(r'[^\s<>"\\]{1,256}', self.name):
            raise RequestError(self.field, "a name has 1 to 256 characters, with no spaces, quotes or angle brackets")

    @classmethod
    def custom(cls, field: str, name: str, description: str | None, syntax: str | None, definition: str) -> "Tool":
        """Make a function of one string. With a `syntax`, lark or regex, the string follows `definition`."""
        about = f"Raw text that matches this {syntax} grammar:\n{definition}" if syntax else "Raw text."
        schema: Schema = {"type": "string", "description": about}
        if syntax == "regex":
            schema["pattern"] = f"^(?:{definition})$"
        parameters = {"type": "object", "properties": {RAW_INPUT: schema}, "required": [RAW_INPUT]}
        lark = definition if syntax == "lark" else None
        return cls(field, name, description, parameters, syntax == "regex", True, lark)

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


@dataclass(frozen=True)
class Toolbox:
    """The tools, and which may be called. The prompt shows them all, so that another choice keeps its prefix."""

    tools: Sequence[Tool] = ()
    mode: Literal["auto", "none", "required"] = "auto"
    names: Sequence[str] | None = None  # only these may be called
    is_parallel: bool = True

    def __post_init__(self) -> None:
        known: set[str] = set()
        for tool in self.tools:
            if tool.name in known:
                raise RequestError(tool.field, f"another tool is also named {tool.name!r}")
            known.add(tool.name)
        if unknown := [name for name in self.names or () if name not in known]:
            raise RequestError("tool_choice", f"no tool is named {unknown[0]!r}")
        if self.mode == "required" and not self.callable:
            raise RequestError("tool_choice", "it requires a call, but there is no tool to call")

    @property
    def listed(self) -> list[Tool]:
        """The tools that the top of the prompt shows."""
        return [tool for tool in self.tools if not tool.is_deferred]

    @property
    def callable(self) -> list[Tool]:
        return [tool for tool in self.tools if self.mode != "none" and (self.names is None or tool.name in self.names)]

    def is_custom(self, name: str) -> bool:
        return any(tool.is_custom and tool.name == name for tool in self.tools)


@dataclass(frozen=True)
class CallSyntax:
    """How a template writes a tool call: the trigger, the name between two texts, the arguments, and the footer."""

    trigger: str  # once a model has written this, the grammar takes over
    before_name: str
    after_name: str
    footer: str

    def __reduce__(self) -> str:
        """Pickle it by name, since each is a constant that is known by its identity."""
        return next(name for name, value in globals().items() if value is self)

    def header(self, name: str) -> str:
        return self.trigger + self.before_name + name + self.after_name


XML = CallSyntax("<tool_call>\n", "<function=", ">\n", "</function>\n</tool_call>")
TAGGED_JSON = CallSyntax("<tool_call>", '\n{"name": "', '", "arguments": ', "}\n</tool_call>")  # Qwen3, Hermes
BARE_JSON = CallSyntax('{"name":', ' "', '", "parameters": ', "}")  # Llama 3: the whole answer is one call


def without_lone_surrogates(json_text: bytes) -> bytes:
    """Replace half of a surrogate pair by U+FFFD. JavaScript writes one where it cuts a string inside an emoji."""
    return _SURROGATES.sub(lambda found: rb"\ufffd" if found[1] else found[0], json_text)


def read_arguments(text: str) -> dict[str, Any]:
    """Parse what there is of a call's arguments, which a token limit may have cut anywhere."""
    try:
        arguments = from_json(
            without_lone_surrogates(text.encode()), allow_partial="trailing-strings", allow_inf_nan=False
        )
    except ValueError:
        arguments = None
    if isinstance(arguments, dict):
        return arguments
    return {} if text.strip() in ("", "null") else {"arguments": text}


def past_call(name: str, arguments: str | dict[str, Any], call_id: str | None) -> dict[str, Any]:
    """Describe an earlier call as a template takes it."""
    mapping = read_arguments(arguments) if isinstance(arguments, str) else arguments
    return {"id": call_id or "", "type": "function", "function": {"name": name, "arguments": mapping}}


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
