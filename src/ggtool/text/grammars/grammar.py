"""Grammars in llguidance's terms, made from what a request holds."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from ggtool.errors import RequestError
from ggtool.text.grammars.gbnf import gbnf_as_lark
from ggtool.text.schemas import Schema

MAX_GRAMMAR_BYTES = 1 << 20
# A recursive GBNF grammar is parsed a character at a time, which takes more items than the default allows.
LIMITS = LLParserLimits(step_max_items=2_000_000, verbose_errors=False)
# With free white space a model can pad a value for ever.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?", "coerce_one_of": True}


def one_line(problem: object) -> str:
    return re.sub(r"\s+", " ", str(problem)).strip()[:400]


@lru_cache(maxsize=1024)  # an agent sends the same tools with every request
def _cached_problems(source: str) -> tuple[bool, list[str]]:
    return LLMatcher.validate_grammar_with_warnings(source, limits=LIMITS)


@dataclass(frozen=True)
class Grammar:
    field: str  # of the request, to blame
    parts: tuple[dict[str, Any], ...]  # the first is the start, and refers to the others as @name

    @classmethod
    def of_lark(cls, field: str, lark: str, named: Mapping[str, "Grammar"] | None = None) -> "Grammar":
        others = (grammar.parts[0] | {"name": name} for name, grammar in (named or {}).items())
        return cls(field, ({"lark_grammar": lark}, *others))

    @classmethod
    def of_schema(cls, field: str, schema: Schema) -> "Grammar":
        return cls(field, ({"json_schema": schema | {"x-guidance": _JSON_LAYOUT | {"lenient": True}}},))

    @classmethod
    def of_gbnf(cls, field: str, text: str) -> "Grammar":
        _check_size(field, text)
        try:
            return cls.of_lark(field, gbnf_as_lark(text))
        except Exception as error:  # the library raises nothing narrower
            raise RequestError(field, f"not valid GBNF: {one_line(error)}") from None

    @property
    def source(self) -> str:
        return json.dumps({"grammars": self.parts})

    def check(self, is_strict: bool) -> list[str]:
        """Raises RequestError if it is broken. Returns what cannot be enforced, which `is_strict` refuses too."""
        _check_size(self.field, source := self.source)
        validate = _cached_problems if len(source) < 1 << 14 else _cached_problems.__wrapped__
        is_error, problems = validate(source)
        if is_error or (is_strict and problems):
            raise RequestError(self.field, f"it cannot be enforced: {one_line(problems[0])}")
        return list(map(one_line, problems))


def _check_size(field: str, text: str) -> None:
    if len(text) > MAX_GRAMMAR_BYTES:
        raise RequestError(field, f"it is larger than the limit of {MAX_GRAMMAR_BYTES >> 20} MiB")
