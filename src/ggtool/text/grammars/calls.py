"""The grammar of tool calls, in a template's syntax and with each tool's schema."""

from llguidance import regex_to_lark

from ggtool.errors import RequestError
from ggtool.text.grammars.grammar import Grammar
from ggtool.text.schemas import Parameter, Schema, listed_values, parameters_of
from ggtool.text.tools import BARE_JSON, PARAMETER_CLOSE, PARAMETER_OPEN, XML, CallSyntax, Tool, Toolbox, to_json

# A value ends only where the next tag begins, so that a string can hold the closing tag itself.
# Every value therefore takes the "<" of the tag after it.
_VALUE_END = to_json(f"\n{PARAMETER_CLOSE}<")
_UP_TO_END = r"(?s:.*)<\/parameter>\n<"
_COMMON_RULES = (f"text[lazy]: /{_UP_TO_END}/", r"SPACE: /[ \n]{1,4}/", r"KEY: /[^<>\n]{1,256}>\n/")
_MAX_TRACKED = 64  # a rule's argument has a bit for each parameter that has been given


def _string_limits(schema: Schema) -> list[str]:
    limits = []
    if "minLength" in schema or "maxLength" in schema:
        low, high = (
            size if isinstance(size := schema.get(key), int) else default
            for key, default in (("minLength", 0), ("maxLength", ""))
        )
        limits.append(f"/(?s:.{{{low},{high}}})/")
    if isinstance(pattern := schema.get("pattern"), str):
        before, after = ("" if anchored else "(?s:.*)" for anchored in (pattern[:1] == "^", pattern[-1:] == "$"))
        limits.append(f"/{before}(?:{regex_to_lark(pattern.removeprefix('^').removesuffix('$'), 'dw')}){after}/")
    return limits


class _Builder:
    def __init__(self, syntax: CallSyntax) -> None:
        self.rules = list(_COMMON_RULES)
        self.named: dict[str, Grammar] = {}
        self._syntax = syntax

    def refer_to(self, grammar: Grammar) -> str:
        name = f"part{len(self.named)}"
        self.named[name] = grammar
        return f"@{name}"

    def _enforceable(self, tool: Tool, grammar: Grammar) -> bool:
        """An agent's tools come from many authors, and one odd schema must not fail every request."""
        try:
            grammar.check(tool.is_strict)
        except RequestError:
            if tool.is_strict:
                raise
            return False
        return True

    def _json(self, tool: Tool, schema: Schema, fallback: Schema) -> str:
        grammar = Grammar.of_schema(tool.field, schema)
        return self.refer_to(grammar if self._enforceable(tool, grammar) else Grammar.of_schema(tool.field, fallback))

    def _string(self, tool: Tool, schema: Schema) -> str:
        if not (limits := _string_limits(schema)):
            return "text"
        lexeme = f"(({' & '.join(limits)}) {_VALUE_END}) & ~/{_UP_TO_END}(?s:.+)/"
        if not self._enforceable(tool, Grammar.of_lark(tool.field, f"start: VALUE\nVALUE: {lexeme}")):
            return "text"
        name = f"STRING{len(self.rules)}"
        self.rules.append(f"{name}: {lexeme}")
        return name

    def _xml_value(self, tool: Tool, parameter: Parameter) -> str:
        """A string is raw, and any other value is JSON."""
        if tool.input_grammar:
            tool.input_grammar.check(is_strict=False)
            return f"{self.refer_to(tool.input_grammar)} {_VALUE_END}"
        if "string" not in parameter.types:
            return f"{self._json(tool, parameter.schema, {'type': sorted(parameter.types)})} {_VALUE_END}"
        options = []
        for schema in parameter.alternatives:
            if (values := listed_values(schema)) is not None:
                texts = (value if isinstance(value, str) else to_json(value) for value in values)
                options += [to_json(f"{text}\n{PARAMETER_CLOSE}<") for text in texts]
            elif len(parameter.alternatives) == 1 and parameter.types == {"string"}:
                options.append(self._string(tool, schema))
            else:
                return "text"
        return f"({' | '.join(options)})"

    def _xml_arguments(self, tool: Tool) -> str:
        """Parameters in any order, each at most once, and the footer only after the required ones."""
        parameters, is_open = parameters_of(tool.parameters)
        ordered = sorted(parameters.items(), key=lambda item: not item[1].is_required)
        steps = [to_json(f"{PARAMETER_OPEN[1:]}{key}>\n") + " " + self._xml_value(tool, p) for key, p in ordered]
        others = [f"{to_json(PARAMETER_OPEN[1:])} KEY text"] * is_open
        footer = to_json(self._syntax.footer[1:])
        if not 0 < len(steps) <= _MAX_TRACKED:
            return f'"<" ({" | ".join(steps + others)})* {footer}' if steps or others else f'"<" {footer}'
        rule, n_required = f"given{len(self.rules)}", sum(parameter.is_required for _, parameter in ordered)
        branches = [footer + f" %if is_ones([0:{n_required}])" * bool(n_required)]
        branches += [f"{step} {rule}::set_bit({bit}) %if bit_clear({bit})" for bit, step in enumerate(steps)]
        branches += [f"{step} {rule}::_" for step in others]
        self.rules.append(f"{rule}::_ : " + "\n | ".join(branches))
        return f'"<" {rule}::0x0'

    def call(self, tool: Tool) -> str:
        """From just after the trigger."""
        header = to_json(self._syntax.header(tool.name).removeprefix(self._syntax.trigger))
        if self._syntax is XML:
            return f"{header} {self._xml_arguments(tool)}"
        schema = tool.parameters or {"properties": {}}
        closed = {"additionalProperties": False} if "properties" in schema else {}
        arguments = self._json(tool, closed | schema | {"type": "object"}, {"type": "object"})
        return f"{header} {arguments} {to_json(self._syntax.footer)}"


def call_grammar(toolbox: Toolbox, syntax: CallSyntax, has_trigger: bool, or_answer: Grammar | None = None) -> Grammar:
    """Calls to the end of the turn. Without `has_trigger` it starts just after the first call's."""
    builder, trigger = _Builder(syntax), to_json(syntax.trigger)
    calls = "\n | ".join(map(builder.call, toolbox.callable))
    more = f"(SPACE? {trigger} call)*" if toolbox.is_parallel and syntax is not BARE_JSON else ""
    start = f"start: {trigger * has_trigger} call {more} SPACE?"
    start += f" | {builder.refer_to(or_answer)}" if or_answer else ""
    return Grammar.of_lark("tools", "\n".join([start, f"call: {calls}", *builder.rules]), builder.named)
