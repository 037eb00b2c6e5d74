"""A schema's `pattern`, as JavaScript or Python spells it, in the syntax of llguidance's regular expressions."""

import re

from llguidance import regex_to_lark

ANY_TEXT = "(?s:.*)"
_PART = re.compile(
    r"""\[\^?\](?:\\.|[^\][\\])*\]              # a class that starts with ], as in Python
      | \[\^?(?:\[:\w+:\]|\\.|[^\]\\])*\]
      | \\(?:[pPux]\{[^}]*\}|k<[^>]*>|.)
      | \(\?(?:<?[=!]|P=\w+\))
      | \{\d+(?:,\d*)?\}
      | .""",
    re.DOTALL | re.VERBOSE,
)
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")
_BACK_REFERENCE = re.compile(r"\\[1-9]|\\k<.*|\(\?P=.*")
_OPERATOR_IN_CLASS = re.compile(r"(\\.|\[:\w+:\])|[\[&~]", re.DOTALL)  # plain characters elsewhere
_RESPELLED = {"[^]": "(?s:.)", "{": r"\{", "}": r"\}", r"\0": r"\x00", r"\Z": "$", r"\z": "$", r"\A": "^"}


def _nesting(part: str) -> int:
    return (part[0] == "(") - (part[-1] == ")" and part[0] != "\\")


def regular(pattern: str) -> tuple[str, bool]:
    """The pattern, and whether that is all of it. What no automaton can check is left out, so it then allows more."""
    kept, is_whole, n_open = [], True, 0
    for part in _PART.findall(pattern):
        if n_open:  # inside a look-around
            n_open += _nesting(part)
        elif _LOOK_AROUND.fullmatch(part) or part in (r"\b", r"\B"):
            is_whole, n_open = False, _nesting(part)
        elif _BACK_REFERENCE.fullmatch(part):
            is_whole = False
            kept.append(ANY_TEXT)
        elif part[0] == "[" and part not in _RESPELLED:
            kept.append("[" + _OPERATOR_IN_CLASS.sub(lambda found: found[1] or "\\" + found[0], part[1:]))
        else:
            kept.append(_RESPELLED.get(part, part))
    return "".join(kept), is_whole


def as_lexeme(pattern: str) -> str:
    """A `regular` pattern is searched for, and a lexeme must match the whole text."""
    branches: list[list[str]] = [[]]
    n_open = 0
    for part in _PART.findall(pattern):
        n_open += _nesting(part)
        if part == "|" and not n_open:
            branches.append([])
        else:
            branches[-1].append(part)
    whole = []
    for parts in branches:
        starts, ends = parts[:1] == ["^"], parts[-1:] == ["$"]
        inner = regex_to_lark("".join(parts[starts : len(parts) - ends]), "dw")
        whole.append(f"{ANY_TEXT * (not starts)}(?:{inner}){ANY_TEXT * (not ends)}")
    return f"/{'|'.join(whole)}/"
