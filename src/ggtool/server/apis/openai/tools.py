"""OpenAI's tools. Chat nests each definition under its type, and Responses has the same fields flat."""

from dataclasses import replace
from typing import Literal

from ggtool.errors import RequestError
from ggtool.server.apis.bodies import Body, Many, needed
from ggtool.server.apis.wire import Json
from ggtool.text.tools import Tool, Toolbox


class _InputGrammar(Body):
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class _InputFormat(_InputGrammar):
    type: Literal["text", "grammar"]
    grammar: _InputGrammar | None = None


class Definition(Body):
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: _InputFormat | None = None
    defer_loading: bool | None = None

    def tool(self, kind: str, field: str, prefix: str = "", is_deferred: bool | None = False) -> Tool:
        tool = self._tool(kind, field, prefix + needed(self.name, f"{field}.name"))
        return replace(tool, is_deferred=bool(is_deferred if self.defer_loading is None else self.defer_loading))

    def _tool(self, kind: str, field: str, name: str) -> Tool:
        if kind == "function":
            return Tool(field, name, self.description, self.parameters, bool(self.strict))
        if self.format is None or self.format.type == "text":
            return Tool.custom(field, name, self.description, None, "")
        grammar = self.format.grammar or self.format
        syntax = needed(grammar.syntax, f"{field}.format.syntax")
        return Tool.custom(
            field, name, self.description, syntax, needed(grammar.definition, f"{field}.format.definition")
        )


class Invocation(Body):
    """What an earlier call asked of its tool."""

    name: str | None = None  # a stream that broke off may have left a call without one
    arguments: str | Json | None = None
    input: str | None = None


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class _Named(Body):
    type: str
    name: str | None = None
    namespace: str | None = None
    function: Definition | None = None
    custom: Definition | None = None

    def tool_name(self) -> str:
        if self.type not in ("function", "custom"):
            raise RequestError("tool_choice", f"this server cannot call a tool of the type {self.type!r}")
        return full_name(self.namespace, needed((self.function or self.custom or self).name, "tool_choice.name"))


class _Allowed(Body):
    mode: Literal["auto", "required"] | None = None
    tools: Many[_Named] | None = None


class NamedChoice(_Named, _Allowed):
    allowed_tools: _Allowed | None = None


ToolChoice = Literal["auto", "none", "required", "any"] | NamedChoice | None


def toolbox_of(tools: list[Tool], choice: ToolChoice, is_parallel: bool | None) -> Toolbox:
    if not isinstance(choice, NamedChoice):
        return Toolbox(tools, "required" if choice == "any" else choice or "auto", None, is_parallel is not False)
    if choice.type != "allowed_tools":
        return Toolbox(tools, "required", [choice.tool_name()], is_parallel=False)
    allowed = choice.allowed_tools or choice
    names = [tool.tool_name() for tool in needed(allowed.tools, "tool_choice.tools")]
    return Toolbox(tools, allowed.mode or "auto", names, is_parallel is not False)
