"""GBNF as llguidance's Lark, with the same language.

llguidance's own converter makes lexemes of whole rules, and its lexer is greedy: after `a ::= "x"+`, the
rule `root ::= a "xy"` can never finish. So a grammar here is either one lexeme, if no rule is recursive, or
else has a lexeme for each character.
"""

import re
from graphlib import CycleError, TopologicalSorter

from llguidance import gbnf_to_lark as gbnf

_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)", re.DOTALL)
_CHARACTER = re.compile(r"\\x..|\\.|.", re.DOTALL)  # as the parser leaves it: itself, or an escape
_NAMED = {"\\n": "\n", "\\r": "\r", "\\t": "\t"}


def _without_unicode_escape(found: re.Match[str]) -> str:
    """The parser would drop its leading zeros, and so run it into the next character."""
    if not (digits := found[1] or found[2]):
        return found[0]
    code = int(digits, 16)
    return f"\\x{code:02x}" if code < 0x100 else chr(code)


def _regex_character(written: str) -> str:
    code = int(written[2:], 16) if written.startswith("\\x") else ord(_NAMED.get(written, written[-1]))
    return f"\\x{{{code:x}}}"


def _regex_class(written: str) -> str:
    if written == ".":
        return "(?s:.)"
    negation = "^" * written.startswith("[^")
    characters, parts = _CHARACTER.findall(written[1 + len(negation) : -1]), []
    while characters:
        parts.append(_regex_character(characters.pop(0)))
        if len(characters) > 1 and characters[0] == "-":
            parts.append(characters.pop(0) + _regex_character(characters.pop(0)))
    return f"[{negation}{''.join(parts)}]"


def _references(node: gbnf.ASTNode) -> set[str]:
    return {node.name} if isinstance(node, gbnf.RuleRefNode) else set().union(*map(_references, node.children()))


def _expression(node: gbnf.ASTNode, names: dict[str, str]) -> str:
    parts = [_expression(child, names) for child in node.children()]
    match node:
        case gbnf.LiteralNode():
            parts = [f"/{_regex_character(character)}/" for character in _CHARACTER.findall(node.value)]
        case gbnf.RegexNode():
            return f"/{_regex_class(node.rx)}/"
        case gbnf.RuleRefNode():
            return names[node.name]
        case gbnf.RepetitionNode() if node.max_times != 0:
            return f"({parts[0]}){{{node.min_times},{node.max_times or ''}}}"
        case gbnf.RepetitionNode():
            parts = []
        case gbnf.AlternativeNode() if len(parts) > 1:
            return f"({' | '.join(parts)})"
    return " ".join(parts) or '""'


def gbnf_as_lark(text: str) -> str:
    rules = gbnf.GrammarParser().parse(_ESCAPE.sub(_without_unicode_escape, text))
    uses = {name: _references(rule) for name, rule in rules.items()}
    if missing := {"root"}.union(*uses.values()) - rules.keys():
        raise ValueError(f"there is no rule named {min(missing)!r}")
    try:
        TopologicalSorter(uses).prepare()
        prefix = "LEXEME"
    except CycleError:
        prefix = "rule"
    names = {name: f"{prefix}{index}" for index, name in enumerate(rules)}
    lines = (f"{names[name]}: {_expression(rule.alternatives, names)}" for name, rule in rules.items())
    return "\n".join([f"start: {names['root']}", *lines])
