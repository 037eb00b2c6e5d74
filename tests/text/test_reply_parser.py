"""Calls come out typed and whole, however the text is cut into pieces."""

import json
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chats import WEATHER, xml_call

from ggtool.text.reply_parser import ReplyParser
from ggtool.text.tools import BARE_JSON, TAGGED_JSON, XML, Tool, Toolbox

TOOLS = Toolbox([Tool("tools", "weather", parameters=WEATHER), Tool("tools", "now")])
PARIS, ROME = xml_call(city="Paris"), xml_call(city="Rome")
CALLS = {city: [("call", "weather"), ("arguments", f'{{"city": "{city}"}}'), ("end", "")] for city in ("Paris", "Rome")}


def parse(text, toolbox=TOOLS, syntax=XML, in_thought=False, ends_turn=True):
    results = []
    for size in (1, 2, 3, 7, len(text)):
        parser = ReplyParser(in_thought, toolbox, syntax)
        pieces = [piece for start in range(0, len(text), size) for piece in parser.push(text[start : start + size])]
        pieces += parser.finish(ends_turn)
        results.append([(kind, "".join(p.text for p in run)) for kind, run in groupby(pieces, lambda p: p.kind)])
    assert all(result == results[0] for result in results)
    return results[0]


def value_of(written, schema, **root):
    toolbox = Toolbox([Tool("tools", "f", parameters={"properties": {"v": schema}} | root)])
    _, (_, arguments), _ = parse(xml_call("f", v=written, w="1x"), toolbox)
    values = json.loads(arguments)
    assert values["w"] == "1x"
    return values["v"]


@pytest.mark.parametrize(
    "text",
    [
        "02134",
        "true",
        "30",
        "null",
        '"quoted"',
        "",
        "\n",
        "    if a:\n\treturn {1}\n",
        "\n\na\n\n",
        "é🙂\\n",
        "a </parameter> b",
        "a\n</parameter>\nb",
        "a\n</function>\n</tool_call>\nb",
        "<parameter=x>\n",
        "</think>",
    ],
)
def test_a_string_stays_as_it_was_written(text):
    assert value_of(text, {"type": "string"}) == text


@settings(max_examples=60)
@given(st.lists(st.sampled_from(["a", "\n", " ", "<", "</parameter>", "</para", '"', "1"]), max_size=8).map("".join))
def test_any_string_without_the_terminator_survives(text):
    if "</parameter>\n<" not in text + "\n<":
        assert value_of(text, {"type": "string"}) == text


@pytest.mark.parametrize(
    ("written", "schema", "expected"),
    [
        ("30", {"type": "integer"}, 30),
        ("-1.5e3", {"type": "number"}, -1500.0),
        ("true", {"type": "boolean"}, True),
        ('[1, {"a": "</parameter>"}]', {"type": "array"}, [1, {"a": "</parameter>"}]),
        ("null", {"anyOf": [{"type": "string"}, {"type": "null"}]}, None),
        ("nullable", {"type": ["string", "null"]}, "nullable"),
        ("30", {"type": ["string", "null"]}, "30"),
        ("30", {"type": ["string", "number"]}, 30),
        ("02134", {"type": ["string", "integer"]}, "02134"),
        ("1", {"enum": ["1", "2"]}, "1"),
        ("1", {"enum": [1, 2]}, 1),
        ("7", {"$ref": "#/$defs/zip"}, "7"),
        ("7", {"allOf": [{"$ref": "#/$defs/zip"}]}, "7"),
        ("7", {"$ref": "#/$defs/loop"}, 7),
        ('{"a": 1}', {}, {"a": 1}),
        ("{not json", {"type": 5}, "{not json"),
        ("NaN", True, "NaN"),
    ],
)
def test_a_value_is_typed_by_its_schema(written, schema, expected):
    value = value_of(written, schema, **{"$defs": {"zip": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}})
    assert (value, type(value)) == (expected, type(expected))


def test_a_long_string_is_released_before_it_ends():
    pieces = ReplyParser(False, TOOLS, XML).push(PARIS.partition("is")[0])
    assert "".join(piece.text for piece in pieces[1:]) == '{"city": "Par'


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Let me look.\n\n{PARIS}\n{ROME}\n", [("text", "Let me look."), *CALLS["Paris"], *CALLS["Rome"]]),
        (xml_call("now"), [("call", "now"), ("arguments", "{}"), ("end", "")]),
        ("Write `<tool_call>` <tool \n", [("text", "Write `<tool_call>` <tool \n")]),
        (xml_call("unknown"), [("text", xml_call("unknown"))]),
        (PARIS.partition("is")[0], [("call", "weather"), ("arguments", '{"city": "Par')]),
        ("So\n<tool_call>\n<function=wea", [("text", "So")]),
    ],
)
def test_text_and_calls_are_split(text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Hm.\n\n{PARIS}", [("thought", "Hm."), *CALLS["Paris"]]),
        (f"Hm.\n{PARIS}\n{ROME}\n</think>\n\n", [("thought", "Hm."), *CALLS["Paris"], *CALLS["Rome"]]),
        (f"Hm.\n{PARIS}\n</think>\n\nSunny", [("thought", f"Hm.\n{PARIS}"), ("text", "Sunny")]),
        (f"{PARIS}\n</think>\n\n{ROME}", [("thought", PARIS), *CALLS["Rome"]]),
        (f"{PARIS} No, rather\n{ROME}", [("thought", f"{PARIS} No, rather"), *CALLS["Rome"]]),
        (f"{PARIS} would be one way", [("thought", f"{PARIS} would be one way")]),
        (xml_call(days="three"), [("thought", xml_call(days="three"))]),
        (PARIS[:-3], [("thought", PARIS[:-3])]),
    ],
)
def test_a_call_in_a_thought_counts_only_if_the_turn_ends_with_it(text, expected):
    assert parse(text, in_thought=True) == expected
    assert parse(PARIS, in_thought=True, ends_turn=False) == [("thought", PARIS)]


def test_a_call_in_a_thought_obeys_the_choice():
    assert parse(PARIS, Toolbox(TOOLS.tools, "none"), in_thought=True) == [("thought", PARIS)]
    assert parse(PARIS, Toolbox(TOOLS.tools, names=["now"]), in_thought=True) == [("thought", PARIS)]
    assert parse(PARIS + ROME, Toolbox(TOOLS.tools, is_parallel=False), in_thought=True) == CALLS["Paris"]


LEFT_OPEN = PARIS.replace("</parameter>\n", "")
UNTAGGED = PARIS.removeprefix("<tool_call>\n")
BARE = UNTAGGED.removesuffix("\n</tool_call>")


def test_a_turn_may_end_with_its_call_closed_and_the_last_value_open():
    assert parse(LEFT_OPEN) == parse(f"{LEFT_OPEN}\n") == parse(LEFT_OPEN, in_thought=True) == CALLS["Paris"]
    assert parse(f"{ROME}\n{LEFT_OPEN}") == CALLS["Rome"] + CALLS["Paris"]
    assert parse(LEFT_OPEN, ends_turn=False) == [("call", "weather"), ("arguments", '{"city": "Paris')]
    quoting = f"a\n{XML.footer}\nb"
    assert json.loads(parse(LEFT_OPEN.replace("Paris", quoting))[1][1]) == {"city": quoting}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (UNTAGGED, CALLS["Paris"]),
        (f"Let me look.\n\n{BARE}\n", [("text", "Let me look."), *CALLS["Paris"]]),
        (f"{UNTAGGED}\n{ROME}\n", CALLS["Paris"] + CALLS["Rome"]),
        (f"{BARE}\n{BARE}\nDone.", [*CALLS["Paris"], *CALLS["Paris"], ("text", "Done.")]),
        (LEFT_OPEN.removeprefix("<tool_call>\n"), CALLS["Paris"]),
        (
            f"So:\n<function=weather>\nopens one.\n{ROME}",
            [("text", "So:\n<function=weather>\nopens one."), *CALLS["Rome"]],
        ),
    ],
)
def test_a_whole_call_at_the_start_of_a_line_needs_no_opening_tag(text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        f"Write {BARE}",
        BARE.replace("weather", "unknown"),
        f"So\n\n{BARE[:-3]}",
        BARE.replace("city", "days"),
        "a\n<fun",
    ],
    ids=["in a line", "not offered", "not whole", "not valid", "only begun"],
)
def test_any_other_untagged_call_stays_text(text):
    assert parse(text) == [("text", text)]


def test_an_untagged_call_obeys_the_choice_and_strictness():
    strict = Toolbox([Tool("tools", "weather", parameters=WEATHER, is_strict=True)])
    assert parse(BARE, Toolbox(TOOLS.tools, "none")) == parse(BARE, strict) == [("text", BARE)]
    assert parse(f"{UNTAGGED}\n{ROME}", Toolbox(TOOLS.tools, is_parallel=False)) == CALLS["Paris"]


@pytest.mark.parametrize("syntax", [TAGGED_JSON, BARE_JSON])
def test_a_json_call_keeps_its_arguments_as_written(syntax):
    arguments = json.dumps({"city": 'a"}\\', "more": {"b": "}\n</tool_call>"}})
    call = syntax.header("weather") + arguments + syntax.footer
    assert parse(call, syntax=syntax) == [("call", "weather"), ("arguments", arguments), ("end", "")]
    assert parse('{"name": "Bob"}', syntax=syntax) == [("text", '{"name": "Bob"}')]
    assert len(parse(f"Like {call}", syntax=syntax)) == (1 if syntax is BARE_JSON else 4)
