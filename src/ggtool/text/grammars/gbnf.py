"""GBNF as llguidance's Lark, with the same language.

llguidance's own converter makes lexemes of whole rules, and its lexer is greedy: after `a ::= "x"+`, the
rule `root ::= a "xy"` can never finish. So a grammar here is either one lexeme, if no rule is recursive and no
token is named, or else has a lexeme for each character.
"""

import re
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from llguidance import gbnf_to_lark as gbnf

from ggtool.errors import RequestError, shortened
from ggtool.text.grammars.grammar import MAX_TOKEN_TERMS, Grammar, TokenTerm, check_size, one_line
from ggtool.text.tokenizer import Tokenizer

_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)", re.DOTALL)
_CHARACTER = re.compile(r"\\x..|\\.|.", re.DOTALL)  # as the parser leaves it: itself, or an escape
# Literals, classes and comments, and then what the parser does not know: a token by its id or its text.
_TOKEN_TERM = re.compile(r'"(?:\\.|[^"\\])*+"?|\[(?:\\.|[^\]\\])*+\]?|#[^\r\n]*|(!?)(<[^>]*+>?)', re.DOTALL)
_TOKEN_IDS = re.compile(r"<\[(\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*)\]>")
_NAMED = {"\\n": "\n", "\\r": "\r", "\\t": "\t"}


def _without_unicode_escape(found: re.Match[str]) -> str:
    """Respell an escape for the parser, which would drop a code point's leading zeros, and which lacks `\\-`."""
    if not (digits := found[1] or found[2]):
        return r"\x2d" if found[0] == r"\-" else found[0]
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


def _token_ids(written: str, tokenizer: Tokenizer) -> tuple[range, ...]:
    if listed := _TOKEN_IDS.fullmatch(written):
        ends = [list(map(int, item.split("-"))) for item in listed[1].split(",")]
    else:
        ends = [tokens] if len(tokens := tokenizer.encode(written)) == 1 and written.endswith(">") else []
    if not ends or not all(each[0] <= each[-1] < len(tokenizer) for each in ends):
        raise ValueError(f"{shortened(written, 80)} names no token of this model")
    return tuple(range(each[0], each[-1] + 1) for each in ends)


def _as_lark(text: str, tokenizer: Tokenizer, first_spare: int) -> tuple[str, tuple[TokenTerm, ...]]:
    terms: dict[TokenTerm, str] = {}

    def name_term(found: re.Match[str]) -> str:
        if not found[2]:
            return found[0]
        term = TokenTerm(_token_ids(found[2], tokenizer), bool(found[1]))
        return f" {terms.setdefault(term, f'τ{len(terms)}')} "  # GBNF's own names are ASCII

    rules = gbnf.GrammarParser().parse(_ESCAPE.sub(_without_unicode_escape, _TOKEN_TERM.sub(name_term, text)))
    if len(terms) > MAX_TOKEN_TERMS:
        raise ValueError(f"it names more than the limit of {MAX_TOKEN_TERMS} sets of tokens")
    names = {name: f"<[{first_spare + index}]>" for index, name in enumerate(terms.values())}
    uses = {name: _references(rule) for name, rule in rules.items()}
    if missing := {"root"}.union(*uses.values()) - rules.keys() - names.keys():
        raise ValueError(f"there is no rule named {min(missing)!r}")
    try:
        TopologicalSorter(uses).prepare()
        prefix = "rule" if terms else "LEXEME"
    except CycleError:
        prefix = "rule"
    names |= {name: f"{prefix}{index}" for index, name in enumerate(rules)}
    lines = [f"{names[name]}: {_expression(rule.alternatives, names)}" for name, rule in rules.items()]
    options = ['%llguidance {"no_forcing": true}'] * bool(terms)  # it would force the tokens of the text before one
    return "\n".join([*options, f"start: {names['root']}", *lines]), tuple(terms)


def gbnf_grammar(field: str, text: str, tokenizer: Tokenizer, n_vocab: int) -> Grammar:
    check_size(field, text)
    try:
        lark, terms = _as_lark(text, tokenizer, n_vocab)
    except RecursionError:
        raise RequestError(field, "not valid GBNF: its brackets nest past the limit of 200") from None
    except Exception as error:  # the library raises nothing narrower
        raise RequestError(field, f"not valid GBNF: {one_line(error)}") from None
    return replace(Grammar.of_lark(field, lark), token_terms=terms)
