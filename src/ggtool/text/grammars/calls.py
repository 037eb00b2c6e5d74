"""The grammar of tool calls, in a template's syntax and with each tool's schema."""

from dataclasses import replace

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
_COMMON_RULES = (f"text[lazy]: /{ANY_TEXT}{_END}/", r"SPACE: /[ \n]{1,4}/", r"KEY: /[^<>\n]{1,256}>\n/")
_MAX_TRACKED = 64  # a rule's argument has a bit for each parameter that has been given
_LIMITS = ("pattern", "minLength", "maxLength")
_MAX_COUNTED = 1 << 14  # characters. Beside a pattern, each token costs time in proportion to the longest length
_ENDLESS = 1 << 31  # characters, which no context has room for


def _string_lexeme(patterns: list[str], low: int, high: int | None) -> str:
    """A raw value and its end, for a lazy rule. It ends at the first closing tag, as the parser does."""

    def characters(least: int, most: int | None) -> str:
        return f"(?s:.{{{least},{'' if most is None else most}}})"

    if patterns:
        unclosed = rf"~/{ANY_TEXT}<\/parameter>(\n<{ANY_TEXT})?/"
        return f"({' & '.join(map(as_lexeme, patterns))} & /{characters(low, high)}/ & {unclosed}) {_VALUE_END}"
    if low == 0:
        return rf"/{characters(0, high)}\n?{_END}/"
    # No end may begin before `low`. The library walks every length of an intersection, so that covers only the
    # stretch that could hold such an end.
    not_early, head = rf"~/{characters(0, low - 1)}\n?{_END}{ANY_TEXT}/", low + len(f"\n{PARAMETER_CLOSE}<")
    if high is not None and high <= head:
        return rf"/{characters(low, high)}\n?{_END}/ & {not_early}"
    tail = rf"/{characters(0, high and high - head)}\n?{_END}/"
    return f"({_string_lexeme([], low, head)}) | ((/{characters(head, head)}/ & {not_early}) {tail})"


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
        """An agent's tools come from many authors, and one odd schema must not fail every request."""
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

    def _string(self, tool: Tool, schema: Schema) -> str:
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
            lexeme = _string_lexeme(kept, low, high if high < _ENDLESS else None)
            is_error, problems = Grammar.of_lark(tool.field, f"start: value\nvalue[lazy]: {lexeme}").problems
            if not is_error:
                self.rules.append(f"string{len(self.rules)}[lazy]: {lexeme}")
                return f"string{len(self.rules) - 1}"
            self._drop(tool, problems)
        return "text"

    def _xml_value(self, tool: Tool, parameter: Parameter) -> str:
        """A string is raw, and any other value is JSON."""
        if tool.input_lark is not None:
            grammar = Grammar.of_lark(tool.field, tool.input_lark)
            check_size(tool.field, grammar.source)
            grammar.check(is_strict=False)
            return f"{self.refer_to(grammar)} {_VALUE_END}"
        if "string" not in parameter.types:
            schema = self_contained(parameter.schema, tool.parameters or {})
            return f"{self._json(tool, schema, {'type': sorted(parameter.types)})} {_VALUE_END}"
        values, options = [None] * ("null" in parameter.types), []
        for schema in parameter.alternatives:
            if (listed := listed_values(schema)) is not None:
                values += listed
            elif types_of(schema) <= {"string", "null"}:
                options.append(self._string(tool, schema))
            else:
                return "text"
        texts = (value if isinstance(value, str) else to_json(value) for value in values)
        options += [to_json(f"{text}\n{PARAMETER_CLOSE}<") for text in texts]
        return "text" if "text" in options else f"({' | '.join(options)})"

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
    if or_answer and or_answer.token_terms:
        raise RequestError(or_answer.field, "a grammar that names tokens cannot be combined with tools")
    builder, trigger = _Builder(syntax), to_json(syntax.trigger)
    calls = "\n | ".join(map(builder.call, toolbox.callable))
    more = f"(SPACE? {trigger} call)*" if toolbox.is_parallel and syntax is not BARE_JSON else ""
    start = f"start: {trigger * has_trigger} call {more} SPACE?"
    start += f" | {builder.refer_to(or_answer)}" if or_answer else ""
    grammar = Grammar.of_lark("tools", "\n".join([start, f"call: {calls}", *builder.rules]), builder.named)
    return replace(grammar, dropped=tuple(builder.dropped))
