"""Grammars in llguidance's terms.

The library can take any time or memory over one, or overflow its stack. So the server calls it only in a worker
process, which has limits of its own.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLParserLimits

from ggtool.errors import RequestError, shortened
from ggtool.text.schemas import Schema

MAX_GRAMMAR_BYTES = 1 << 20
UNENFORCED = "it cannot be enforced: "
# Its lexer's limits refuse ordinary schemas. They also count only what it has not cached, so drafts, which fill
# that cache, would decide whether a request fails.
_NO_LIMIT = 1 << 31
LIMITS = LLParserLimits(
    max_items_in_row=_NO_LIMIT,
    initial_lexer_fuel=_NO_LIMIT,
    step_lexer_fuel=_NO_LIMIT,
    step_max_items=2_000_000,  # a recursive GBNF grammar is parsed a character at a time
    max_lexer_states=_NO_LIMIT,
    verbose_errors=False,
)
# With free white space a model can pad a value for ever.
_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "coerce_one_of": True,
    "lenient": True,
}

MAX_TOKEN_TERMS = 256


class TokenTerm(NamedTuple):
    """A term of GBNF that matches one whole token out of a set."""

    ids: tuple[range, ...]
    is_negated: bool


def one_line(problem: object) -> str:
    return shortened(re.sub(r"\s+", " ", str(problem)).strip(), 400)


@lru_cache(maxsize=1024)  # an agent sends the same tools with every request
def _cached_problems(source: str) -> tuple[bool, list[str]]:
    return LLMatcher.validate_grammar_with_warnings(source, limits=LIMITS)


@dataclass(frozen=True)
class Grammar:
    field: str  # of the request, to blame
    parts: tuple[dict[str, Any], ...]  # the first is the start, and refers to the others as @name
    dropped: tuple[str, ...] = ()  # what was asked for and is not in it
    token_terms: tuple[TokenTerm, ...] = ()  # the library knows each as a spare token, numbered after the real ones

    @classmethod
    def of_lark(cls, field: str, lark: str, named: Mapping[str, "Grammar"] | None = None) -> "Grammar":
        others = (grammar.parts[0] | {"name": name} for name, grammar in (named or {}).items())
        return cls(field, ({"lark_grammar": lark}, *others))

    @classmethod
    def of_plain_schema(cls, field: str, schema: Schema, dropped: tuple[str, ...] = ()) -> "Grammar":
        """Make a grammar of a schema in the library's own dialect. `json_grammar` takes one as clients write it."""
        return cls(field, ({"json_schema": schema | {"x-guidance": _JSON_OPTIONS}},), dropped)

    @cached_property
    def source(self) -> str:
        return json.dumps({"grammars": self.parts})

    def __hash__(self) -> int:
        return hash(self.source)

    @cached_property
    def problems(self) -> tuple[bool, list[str]]:
        """Whether it is broken, and how, or else what the library passes over."""
        validate = _cached_problems if len(self.source) < 1 << 14 else _cached_problems.__wrapped__
        return validate(self.source)

    def check(self, is_strict: bool) -> list[str]:
        """Return what is not enforced. Raises RequestError if the grammar is broken, or with `is_strict` incomplete."""
        is_error, problems = self.problems
        problems = list(map(one_line, problems if is_error else [*self.dropped, *problems]))
        if is_error or (is_strict and problems):
            raise RequestError(self.field, UNENFORCED + problems[0])
        return problems


def check_size(field: str, text: str) -> None:
    if len(text) > MAX_GRAMMAR_BYTES:
        raise RequestError(field, f"it is larger than the limit of {MAX_GRAMMAR_BYTES >> 20} MiB")
