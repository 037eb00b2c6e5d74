"""The grammar of tool calls, in a template's syntax and with each tool's schema."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from ggtool.errors import RequestError
from ggtool.text.grammars.grammar import UNENFORCED, Grammar, check_size, one_line
from ggtool.text.grammars.json_schema import Respeller, json_grammar
from ggtool.text.grammars.patterns import ANY_TEXT, as_lexeme
from ggtool.text.schemas import Parameter, Schema, listed_values, parameters_of, self_contained, types_of
from ggtool.text.tools import BARE_JSON, PARAMETER_CLOSE, PARAMETER_OPEN, XML, CallSyntax, Tool, Toolbox, to_json

# A value ends only where the next tag begins, so that a string can hold the closing tag itself.
# Every value therefore takes the "<" of the tag after it.
_VALUE_END = to_json(f"\n{PARAMETER_CLOSE}<")
_END = r"<\/parameter>\n<"
# A model may also close its call with the last string still open. That counts only if the turn ends there.
_OPEN_END = r"<\/function>\n<\/tool_call>[ \n]{0,4}"
_COMMON_RULES = (
    f"text[lazy]: /{ANY_TEXT}{_END}/",
    f"OPEN_TEXT: /{ANY_TEXT}{_OPEN_END}/",
    r"SPACE: /[ \n]{1,4}/",
    r"KEY: /[^<>\n]{1,256}>\n/",
)
_MAX_TRACKED = 64  # a rule's argument has a bit for each parameter that has been given
_LIMITS = ("pattern", "minLength", "maxLength")
_MAX_COUNTED = 1 << 14  # characters. Beside a pattern, each token costs time in proportion to the longest length
_ENDLESS = 1 << 31  # characters, which no context has room for


class _Value(NamedTuple):
    """The expressions for a parameter's value: with its closing tag, and with the call's in place of that."""

    closed: str
    left_open: Sequence[str] = ()


_TEXT = _Value("text", ["OPEN_TEXT"])


def _string_lexeme(patterns: list[str], low: int, high: int | None, is_open: bool = False) -> str:
    """Return the lexeme of a raw value and its end. Like the parser, a lazy rule ends at the first closing tag."""
    end = rf"\n{_OPEN_END}" if is_open else rf"\n?{_END}"

    def characters(least: int, most: int | None) -> str:
        return f"(?s:.{{{least},{'' if most is None else most}}})"

    if patterns:
        unclosed = rf"~/{ANY_TEXT}<\/parameter>(\n<{ANY_TEXT})?/"
        value = f"({' & '.join(map(as_lexeme, patterns))} & /{characters(low, high)}/ & {unclosed})"
        return f"{value} /{end}/" if is_open else f"{value} {_VALUE_END}"
    if low == 0:
        return f"/{characters(0, high)}{end}/"
    # No end may begin before `low`. The library walks every length of an intersection, so that covers only the
    # stretch that could hold such an end.
    not_early, head = rf"~/{characters(0, low - 1)}\n?{_END}{ANY_TEXT}/", low + len(f"\n{PARAMETER_CLOSE}<")
    if high is not None and high <= head:
        return f"/{characters(low, high)}{end}/ & {not_early}"
    tail = f"/{characters(0, high and high - head)}{end}/"
    return f"({_string_lexeme([], low, head, is_open)}) | ((/{characters(head, head)}/ & {not_early}) {tail})"


def _others_given(bit: int, n_required: int) -> list[str]:
    """Return the conditions under which every required parameter has been given, but for that of `bit`."""
    spans = (range(min(bit, n_required)), range(bit + 1, n_required))
    return [f"is_ones([{span.start}:{span.stop}])" for span in spans if span]


def _only_if(conditions: list[str]) -> str:
    return f" %if {reduce(lambda a, b: f'and({a}, {b})', conditions)}" if conditions else ""


class _Builder:
    def __init__(self, syntax: CallSyntax) -> None:
        self.rules = list(_COMMON_RULES)
        self.named: dict[str, Grammar] = {}
        self.dropped: list[str] = []
        self._syntax = syntax

    def refer_to(self, grammar: Grammar) -> str:
        name = f"part{len(self.named)}"
        self.named[name] = grammar
        return f"@{name}"

    def _drop(self, tool: Tool, problems: list[str]) -> None:
        """Note what is not enforced. An agent's tools have many authors, and one odd schema must not fail them all."""
        if tool.is_strict and problems:
            raise RequestError(tool.field, UNENFORCED + one_line(problems[0]))
        self.dropped += [f"{tool.name}: {one_line(problem)}" for problem in problems]

    def _json(self, tool: Tool, schema: Schema, fallback: Schema) -> str:
        try:
            grammar = json_grammar(tool.field, schema)
            problems = grammar.check(is_strict=False)
        except RequestError as error:
            grammar, problems = json_grammar(tool.field, fallback), [error.problem.removeprefix(UNENFORCED)]
        self._drop(tool, problems)
        return self.refer_to(grammar)

    def _string(self, tool: Tool, schema: Schema) -> _Value:
        respell, inner = Respeller(tool.field), schema.get("allOf")
        nodes = [schema, *(inner if isinstance(inner, list) else ())]
        limits = [respell({key: node[key] for key in _LIMITS if key in node}) for node in nodes if type(node) is dict]
        patterns = [node["pattern"] for node in limits if "pattern" in node]
        low = int(max(node.get("minLength", 0) for node in limits))
        high = int(min(node.get("maxLength", _ENDLESS) for node in limits))
        if patterns and _MAX_COUNTED < high < _ENDLESS and not tool.is_strict:
            respell.dropped.append(f"maxLength: {high}")
            high = _ENDLESS
        self._drop(tool, respell.dropped)
        # If the patterns fail, the lengths still hold.
        for kept in [patterns] * bool(patterns) + [[]] * (low > 0 or high < _ENDLESS):
            limit = kept, low, high if high < _ENDLESS else None
            lexeme, number = _string_lexeme(*limit), len(self.rules)
            is_error, problems = Grammar.of_lark(tool.field, f"start: value\nvalue[lazy]: {lexeme}").problems
            if not is_error:
                self.rules += [f"string{number}[lazy]: {lexeme}", f"OPEN{number}: {_string_lexeme(*limit, True)}"]
                return _Value(f"string{number}", [f"OPEN{number}"])
            self._drop(tool, problems)
        return _TEXT

    def _xml_value(self, tool: Tool, parameter: Parameter) -> _Value:
        """Return the expressions for a value. A string is raw, and any other value is JSON."""
        if tool.input_lark is not None:
            grammar = Grammar.of_lark(tool.field, tool.input_lark)
            check_size(tool.field, grammar.source)
            grammar.check(is_strict=False)
            return _Value(f"{self.refer_to(grammar)} {_VALUE_END}")
        if "string" not in parameter.types:
            schema = self_contained(parameter.schema, tool.parameters or {})
            return _Value(f"{self._json(tool, schema, {'type': sorted(parameter.types)})} {_VALUE_END}")
        values, options = [None] * ("null" in parameter.types), []
        for schema in parameter.alternatives:
            if (listed := listed_values(schema)) is not None:
                values += listed
            elif types_of(schema) <= {"string", "null"}:
                options.append(self._string(tool, schema))
            else:
                return _TEXT
        texts = (value if isinstance(value, str) else to_json(value) for value in values)
        options += [_Value(to_json(f"{text}\n{PARAMETER_CLOSE}<")) for text in texts]
        left_open = [lexeme for option in options for lexeme in option.left_open]
        return _TEXT if _TEXT in options else _Value(f"({' | '.join(option.closed for option in options)})", left_open)

    def _xml_arguments(self, tool: Tool) -> str:
        """Return the expression for parameters in any order, each at most once, and the end after the required ones."""
        parameters, takes_others = parameters_of(tool.parameters)
        ordered = sorted(parameters.items(), key=lambda item: not item[1].is_required)
        steps = [(to_json(f"{PARAMETER_OPEN[1:]}{key}>\n"), self._xml_value(tool, p)) for key, p in ordered]
        steps += [(f"{to_json(PARAMETER_OPEN[1:])} KEY", _TEXT)] * takes_others
        footer = f"{to_json(self._syntax.footer[1:])} after_call"
        if not 0 < len(ordered) <= _MAX_TRACKED:
            closed = " | ".join(f"{tag} {value.closed}" for tag, value in steps)
            ends = " | ".join([footer, *(f"{tag} {lexeme}" for tag, value in steps for lexeme in value.left_open)])
            return f'"<" ({closed})* ({ends})' if steps else f'"<" {footer}'
        rule, n_required = f"given{len(self.rules)}", sum(parameter.is_required for _, parameter in ordered)
        branches = [footer + _only_if(_others_given(n_required, n_required))]
        for bit, (tag, value) in enumerate(steps):
            argument = f"set_bit({bit}) %if bit_clear({bit})" if bit < len(ordered) else "_"
            branches.append(f"{tag} {value.closed} {rule}::{argument}")
            conditions = [f"bit_clear({bit})"] * (bit < len(ordered)) + _others_given(bit, n_required)
            branches += [f"{tag} {lexeme}{_only_if(conditions)}" for lexeme in value.left_open]
        self.rules.append(f"{rule}::_ : " + "\n | ".join(branches))
        return f'"<" {rule}::0x0'

    def call(self, tool: Tool) -> str:
        """Return the expression for a call and all that may follow it, from just after the trigger."""
        header = to_json(self._syntax.header(tool.name).removeprefix(self._syntax.trigger))
        if self._syntax is XML:
            return f"{header} {self._xml_arguments(tool)}"
        schema = tool.parameters or {"properties": {}}
        closed = {"additionalProperties": False} if "properties" in schema else {}
        arguments = self._json(tool, closed | schema | {"type": "object"}, {"type": "object"})
        return f"{header} {arguments} {to_json(self._syntax.footer)} after_call"


def call_grammar(toolbox: Toolbox, syntax: CallSyntax, has_trigger: bool, or_answer: Grammar | None = None) -> Grammar:
    """Return the grammar of calls up to the turn's end. Without `has_trigger` it starts just after the first call's."""
    if or_answer and or_answer.token_terms:
        raise RequestError(or_answer.field, "a grammar that names tokens cannot be combined with tools")
    builder, trigger = _Builder(syntax), to_json(syntax.trigger)
    calls = "\n | ".join(map(builder.call, toolbox.callable))
    more = f"({trigger} call)?" if toolbox.is_parallel and syntax is not BARE_JSON else ""
    start = f"start: {trigger * has_trigger} call"
    start += f" | {builder.refer_to(or_answer)}" if or_answer else ""
    rules = [start, f"call: {calls}", f"after_call: SPACE? {more}", *builder.rules]
    grammar = Grammar.of_lark("tools", "\n".join(rules), builder.named)
    return replace(grammar, dropped=tuple(builder.dropped))
