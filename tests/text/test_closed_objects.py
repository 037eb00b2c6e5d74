"""An object that lists its properties gets no others, and closing it bans none that the schema names."""

import pytest
from llguidance import LLMatcher, LLTokenizer

from ggtool.text.grammars.json_schema import json_grammar

BYTES = LLTokenizer("byte")


def having(*names, **keywords):
    return {"type": "object", "properties": {name: {"type": "integer"} for name in names}} | keywords


def holding(**inner):
    return {"type": "object", "properties": inner}


BASE = {"$defs": {"base": having("a")}}
REF = {"$ref": "#/$defs/base"}
CASES = [
    (having("a"), '{"a":1}', '{"a":1,"z":1}'),
    (having(), "{}", '{"z":1}'),
    (having("a", required=["b"]), '{"a":1,"b":1}', '{"b":1,"z":1}'),
    (having("a", additionalProperties=True), '{"a":1,"z":1}', None),
    (having("a", additionalProperties={"type": "string"}), '{"z":"1"}', '{"z":1}'),
    (having("a", patternProperties={"^x": True}), '{"a":1,"x1":1}', '{"z":1}'),
    ({"type": "object"}, '{"z":1}', None),
    ({"type": "array", "items": having("a")}, '[{"a":1}]', '[{"z":1}]'),
    ({"anyOf": [having("a"), having("b")]}, '{"b":1}', '{"a":1,"b":1}'),
    ({"allOf": [having("a"), having("b")]}, '{"a":1,"b":1}', '{"a":1,"z":1}'),
    (having("a", anyOf=[having("b"), having("c")]), '{"a":1,"c":1}', '{"a":1,"z":1}'),
    (BASE | holding(x={"allOf": [REF]}), '{"x":{"a":1}}', '{"x":{"z":1}}'),
    (BASE | having("b") | REF, '{"b":1,"a":1}', '{"b":1,"z":1}'),
    ({"allOf": [holding(x=having("a")), holding(x=having("b"))]}, '{"x":{"a":1,"b":1}}', '{"z":1}'),
    (holding(next={"$ref": "#"}), '{"next":{"next":{}}}', '{"next":{"z":1}}'),
]


def admits(schema, text):
    matcher = LLMatcher(BYTES, json_grammar("schema", schema).source, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize(("schema", "allowed", "banned"), CASES)
def test_only_the_keys_that_a_schema_names_or_opens_are_allowed(schema, allowed, banned):
    assert admits(schema, allowed)
    assert banned is None or not admits(schema, banned)
