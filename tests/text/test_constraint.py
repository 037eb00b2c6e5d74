"""What the masks let a model write."""

import json
import random
from functools import cache, reduce

import jsonschema
import pytest
from support.chats import WEATHER, Script, allowed, xml_call
from support.files import TRUNK

from ggtool.errors import RequestError
from ggtool.formats.gguf_read import read_gguf
from ggtool.text.grammars.calls import call_grammar
from ggtool.text.grammars.constraint import AnswerRule, ReplyConstraint, ThoughtRule
from ggtool.text.grammars.gbnf import gbnf_grammar
from ggtool.text.grammars.json_schema import json_grammar
from ggtool.text.grammars.matcher import matcher_for
from ggtool.text.grammars.token_masks import TokenMasks
from ggtool.text.reply_parser import ReplyParser
from ggtool.text.stream import TextStream
from ggtool.text.tokenizer import Tokenizer
from ggtool.text.tools import BARE_JSON, TAGGED_JSON, XML, Tool, Toolbox

TOOLS = [Tool("tools", "weather", parameters=WEATHER), Tool("tools", "now")]
PARIS = xml_call(city="Paris")
THINK, END = 510, 508


@cache
def masks_of(path=TRUNK):
    tokenizer = Tokenizer(read_gguf(path, header_only=True).metadata)
    return TokenMasks(tokenizer, len(tokenizer))


def gbnf_of(text):
    return gbnf_grammar("grammar", text, masks_of().tokenizer, 512)


class LocalMatcher:
    """Follows a grammar in this process, and notes the questions that a worker would be sent."""

    def __init__(self, grammar, path=TRUNK):
        self._matcher, self._n_sent, self.questions = matcher_for(masks_of(path), grammar).for_reply(), 0, []

    def masks(self, tokens, draft):
        self.questions.append((tokens[self._n_sent :], draft))
        self._n_sent = len(tokens)
        return self._matcher.advance(*self.questions[-1])

    def warm_up(self):
        return


def constraint_of(thought, answer, path=TRUNK):
    matcher = answer.grammar and LocalMatcher(answer.grammar, path)
    return ReplyConstraint(masks_of(path), thought, answer, matcher)


def can_write(text, answer, thought=None, path=TRUNK):
    script = Script(text, masks_of(path), constraint_of(thought, answer, path))
    while script.rest and (token := script.next_token()) is not None:
        script.accept(token)
    return not script.rest and script.next_token() is not None


def calls(mode="required", tools=TOOLS, syntax=XML, **options):
    grammar = call_grammar(Toolbox(tools, mode, **options), syntax, has_trigger=mode == "required")
    return AnswerRule(grammar, b"" if mode == "required" else syntax.trigger.encode(), syntax is BARE_JSON)


@pytest.mark.parametrize(
    ("gbnf", "good", "bad"),
    [
        ('root ::= a "xy"\na ::= "x"+', ["xxy", "xxxy"], ["xy"]),
        ('root ::= a "xy" | "(" root ")"\na ::= "x"+', ["(xxy)"], ["(xy)", "(xxy"]),
        ('root ::= ("ab" | "a") "bc" root?', ["abc", "abbcabc"], ["ac"]),
        ('# comment\r\nroot ::= "\\u00e9a" [\\u0041-\\u0043]{2} .\r\n', ["éaAC\n"], ["éaAD\n"]),
        ('root ::= [-+&&~/\\]\\\\]+ [^a-c] "/\\"\\x41"', ['-&~/]\\é/"A'], ['-b/"A']),
        ('root ::= my-Rule myRule "z"{0}\nmy-Rule ::= "a" | ""\nmyRule ::= ""', ["a", ""], ["z"]),
    ],
)
def test_gbnf_keeps_its_meaning(gbnf, good, bad):
    rule = AnswerRule(gbnf_of(gbnf))
    assert [text for text in good + bad if can_write(text, rule)] == good


@pytest.mark.parametrize("gbnf", ["root ::= 'a'", 'a ::= "b"', "root ::= b", 'root ::= "\\', "root ::= " + "(" * 5000])
def test_broken_gbnf_names_its_field(gbnf):
    with pytest.raises(RequestError, match=r"^grammar: not valid GBNF"):
        gbnf_of(gbnf)


@pytest.mark.parametrize(
    ("text", "is_allowed"),
    [
        (PARIS, True),
        (f"{xml_call(days=3, city='a')}\n{xml_call('now')}\n", True),
        (xml_call(city="a </parameter> b\n</parameter>\n  three\nlines"), True),
        (xml_call(days=3), False),
        (xml_call(city="a", days="three"), False),
        (xml_call(city="a", other=1), False),
        (xml_call("unknown"), False),
        (PARIS + " Done.", False),
        (PARIS[:-1], False),
    ],
)
def test_a_call_follows_its_schema(text, is_allowed):
    assert can_write(text, calls()) == can_write(f"Well.\n{text}", calls("auto")) == is_allowed


def left_open(call):
    return "".join(call.rsplit("</parameter>\n", 1))


def test_a_turn_may_end_with_the_last_string_open_if_the_call_is_otherwise_valid():
    assert can_write(left_open(PARIS), calls()) and can_write(f"So\n{PARIS}\n{left_open(PARIS)}\n", calls("auto"))
    assert can_write(xml_call(city=f"a\n{XML.footer}\nb"), calls()) and not can_write(left_open(PARIS) + "b", calls())
    three = {"properties": {key: {"type": "string"} for key in "abc"}, "required": ["a", "b"]}
    rule, orders = calls(tools=[Tool("t", "f", parameters=three)]), ["a", "ab", "ba", "ac", "abc", "cab"]
    texts = {order: left_open(xml_call("f", **dict.fromkeys(order, "x"))) for order in orders}
    assert [order for order in orders if can_write(texts[order], rule)] == ["ab", "ba", "abc", "cab"]


@pytest.mark.parametrize("limits", [{"maxLength": 3}, {"maxLength": 40}, {"pattern": "^a"}])
def test_a_string_that_is_left_open_keeps_its_limits(limits):
    rule = calls(tools=[Tool("t", "f", parameters={"properties": {"a": {"type": "string", "minLength": 2} | limits}})])
    values = ["a", "ab", "b" * 41, "</parameter>\n<b"]
    assert [value for value in values if can_write(left_open(xml_call("f", a=value)), rule)] == ["ab"]


def test_the_choice_is_enforced():
    assert can_write("No `<tool_call>` is needed", calls("auto")) and not can_write("No call", calls())
    assert can_write(PARIS, calls(is_parallel=False)) and not can_write(PARIS * 2, calls("auto", is_parallel=False))
    assert not can_write(PARIS, calls("auto", names=["now"]))
    none = AnswerRule(None, XML.trigger.encode())
    assert can_write("<tool_ca", none) and not can_write(PARIS, none)
    bare = calls("auto", syntax=BARE_JSON)
    assert can_write('Use {"name": 1}', bare) and not can_write('{"name": 1}', bare)


def test_an_odd_schema_is_loosened_unless_it_is_strict():
    odd = {"properties": {"a": {"type": "array", "items": {"$ref": "#/x"}}, "b": {"type": "string", "pattern": "(?=a"}}}
    assert can_write(xml_call("f", a="[1]", b="c"), calls(tools=[Tool("tools.0", "f", parameters=odd)]))
    with pytest.raises(RequestError, match=r"^tools\.0: it cannot be enforced"):
        calls(tools=[Tool("tools.0", "f", parameters=odd, is_strict=True)])


def test_a_custom_tool_follows_its_own_grammar():
    lark = 'start: "*** Begin" LF line+ "*** End" LF?\nline: "+" /(.*)/ LF\n%import common.LF'
    rule = calls(tools=[Tool.custom("t", "patch", None, "lark", lark), Tool.custom("t", "n", None, "regex", r"\d+")])
    texts = [xml_call("patch", input="*** Begin\n+a\n*** End" + end) for end in ("", "\n", "!")]
    texts += [xml_call("n", input="12"), xml_call("n", input="1a")]
    assert [can_write(text, rule) for text in texts] == [True, True, False, True, False]


def test_a_marker_of_several_tokens_still_starts_the_grammar(shared):
    path = shared / "golden/ggml-vocab-qwen35.gguf"  # it has neither tag as a token, and has `>{` and `>\n\n`
    assert can_write(f"Hm</think>So\n{PARIS}", calls("auto"), ThoughtRule(), path)
    assert not can_write(f"Hm</think><tool_call>\n\n{PARIS}", calls("auto"), ThoughtRule(), path)
    answer = AnswerRule(json_grammar("f", {"type": "object"}))
    assert can_write('Hm</think>\n\n{"a": 1}', answer, ThoughtRule(), path)
    assert not can_write("Hm</think><b>", answer, ThoughtRule(), path)


def test_a_grammar_waits_for_the_thought_and_cannot_be_skipped():
    rule = AnswerRule(gbnf_of('root ::= "yes"'))
    assert can_write("any text</think>\n\nyes", rule, ThoughtRule()) and not can_write("any text", rule, ThoughtRule())
    texts = ["<think>a</think>\n\nyes", "yes", "<think>a</think>\n\nno"]
    assert [can_write(text, rule, ThoughtRule(THINK)) for text in texts] == [True, True, False]


def test_a_budget_forces_the_close_and_then_some_answer():
    constraint = ReplyConstraint(masks_of(), ThoughtRule(None, 2, [10, 511]), AnswerRule())
    options = list(map(allowed, constraint.masks([97, 98, 10, 511, 32, 99])))
    assert [len(tokens) for tokens in options] == [512, 512, 1, 1, 510, 510, 512]
    assert options[2:4] == [{10}, {511}] and END not in options[4]


@pytest.mark.parametrize(
    ("thought", "trigger", "lead"),
    [(None, b"", []), (ThoughtRule(THINK), b"", []), (None, b"!", [120, 33]), (ThoughtRule(), b"", [120, 511, 10, 10])],
    ids=["at once", "instead of a thought", "after a trigger", "after a thought"],
)
def test_a_draft_gets_its_masks_up_to_its_first_barred_token(thought, trigger, lead):
    constraint = constraint_of(thought, AnswerRule(gbnf_of('root ::= "a" [0-9] "b" [0-9]'), trigger))
    found = list(map(allowed, constraint.masks([*lead, 97, 49, 99, 49])))
    assert len(found) == len(lead) + 3 and found[-2:] == [set(range(48, 58)), {98}]
    for token in [*lead, 97, 50]:
        constraint.accept(token)
    assert list(map(allowed, constraint.masks([98]))) == [{98}, set(range(48, 58))]
    assert constraint._matcher.questions[-2:] == [([], [97, 49, 99, 49]), ([97, 50], [98])]


RICH = {
    "type": "object",
    "properties": {
        "unit": {"enum": ["c", "f", None]},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "note": {"type": "string", "minLength": 1, "maxLength": 3},
        "at": {"$ref": "#/$defs/point"},
    },
    "required": ["at", "code"],
    "additionalProperties": False,
    "$defs": {"point": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 9}, "maxItems": 2}},
}


@pytest.mark.parametrize("syntax", [XML, TAGGED_JSON, BARE_JSON])
@pytest.mark.parametrize("seed", range(4))
def test_random_walks_make_valid_calls_and_drafts_leave_no_trace(syntax, seed):
    rng, masks, toolbox = random.Random(seed), masks_of(), Toolbox([Tool("t", "f", parameters=RICH)], "required")
    rules = ThoughtRule(None, 4, [511]), AnswerRule(call_grammar(toolbox, syntax, has_trigger=True))
    plain, drafted = constraint_of(*rules), constraint_of(*rules)
    parser, pieces, token = ReplyParser(True, toolbox, syntax), [], None
    text = TextStream()
    while token not in masks.tokenizer.end_ids:
        draft = []
        while len(draft) < 4 and (open_tokens := allowed(drafted.masks(draft)[-1]) - masks.tokenizer.end_ids):
            draft.append(rng.choice(sorted(open_tokens)))
        options = allowed(plain.masks([])[0])
        assert options == allowed(drafted.masks(draft)[0])
        token = END if END in options else rng.choice([*draft[:1], rng.choice(sorted(options))])
        plain.accept(token)
        drafted.accept(token)
        pieces += parser.push(text.push(masks.piece(token)))
    pieces += parser.finish(is_end_of_turn=True)
    assert pieces[-1].kind == "end"
    jsonschema.validate(json.loads("".join(piece.text for piece in pieces if piece.kind == "arguments")), RICH)


def can_call_with(value, schema, **root):
    return can_write(
        xml_call("f", a=value), calls(tools=[Tool("t", "f", parameters={"properties": {"a": schema}} | root)])
    )


@pytest.mark.parametrize("longest", [100, 5000, 10**6, 10**12])
def test_a_string_with_a_limit_of_any_size_makes_a_whole_call(longest):
    schema = {"type": "string", "minLength": 2, "maxLength": longest}
    values = ["a", "<b>\n</parameter> é", "~" * 100, "~" * 101]
    assert [can_call_with(value, schema) for value in values] == [False, True, True, longest > 100]
    assert can_call_with("ab", schema | {"pattern": "^a"}) and not can_call_with("ba", schema | {"pattern": "^a"})


EMAIL = r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+$"


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "pattern": EMAIL, "maxLength": 5}, ["a@b"], ["ab", "abc@de"]),
        ({"type": "string", "pattern": r"^a$|^\b[b[]{1,2}{$"}, ["a", "b[{"], ["ab", "b"]),
        ({"type": "string", "pattern": r"^(a)\1[^]$"}, ["aab"], ["ba"]),
        ({"type": "string", "pattern": "(", "maxLength": 2}, ["a"], ["abc"]),
        ({"type": "string", "allOf": [{"pattern": "^a"}, {"pattern": "z$"}]}, ["abz"], ["ab"]),
        ({"anyOf": [{"type": "string", "maxLength": 2}, {"type": "null"}]}, ["ab", None], ["abc"]),
        ({"type": "integer", "nullable": True}, [1, None], [True]),
        ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, [2.5], [-1]),
        ({"type": "object", "properties": {"b": {"not": {}}}}, [{}], [{"b": 1}]),
        ({"type": "object", "propertyNames": {"type": "string", "enum": ["b"]}}, [{"b": 1}], [{"c": 1}]),
        ({"type": "array", "items": {"$ref": "#"}}, [[{"a": []}]], [[[]]]),
        ({"type": "array", "items": {"$ref": "#/properties/a"}}, [[[]]], [[1]]),
    ],
)
def test_a_schema_loses_only_what_cannot_be_enforced(schema, good, bad):
    whole = AnswerRule(json_grammar("f", {"type": "object", "properties": {"a": schema}}))
    assert [value for value in good + bad if can_write(json.dumps({"a": value}), whole)] == good
    texts = {value if isinstance(value, str) else json.dumps(value): value for value in good + bad}
    assert [value for text, value in texts.items() if can_call_with(text, schema, type="object")] == good


def test_a_strict_schema_is_refused_for_a_look_ahead_and_not_for_the_name_of_a_pattern():
    assert json_grammar("f", {"type": "string", "format": "cuid", "pattern": "^c"}).check(is_strict=True) == []
    with pytest.raises(RequestError, match="look-around"):
        json_grammar("f", {"type": "string", "pattern": EMAIL}).check(is_strict=True)


def test_an_object_may_have_hundreds_of_optional_properties():
    schema = {"type": ["object", "null"], "properties": {f"p{i}": {"type": "integer"} for i in range(600)}}
    assert can_write('{"p7": 1, "p599": 2}', AnswerRule(json_grammar("f", schema)))


@pytest.mark.parametrize(
    ("gbnf", "good", "bad"),
    [
        (
            "root ::= <[10]> (!<[11,20-29]>)* <[11]>",
            [[10, 11], [10, 507, 195, 169, 11]],
            [[10, 195, 11], [10, 25, 11], [10, 11, 11], [10]],
        ),
        ('root ::= [^x]* <think> "<a>" # <b>', [[97, THINK, 60, 97, 62]], [[THINK, THINK, 60, 97, 62]]),
        (r'root ::= "a" (!<[7]> | [b\-] "x")', [[97, 98, 120], [97, 45, 120], [97, 98]], [[97, 7], [97, 99, 120]]),
    ],
)
def test_gbnf_can_name_tokens(gbnf, good, bad):
    def is_sentence(tokens):
        matcher = LocalMatcher(gbnf_of(gbnf))
        drafted = matcher.masks([], tokens)
        accepted = (token in allowed(matcher.masks(tokens[:n], [])[0]) for n, token in enumerate([*tokens, END]))
        is_whole = all(accepted)
        assert is_whole == (len(drafted) > len(tokens) and END in allowed(drafted[-1]))
        return is_whole

    assert [tokens for tokens in good + bad if is_sentence(tokens)] == good


def test_a_schema_may_nest_deeper_than_the_library_reads():
    schema = reduce(lambda inner, _: {"type": "array", "items": inner}, range(130), {"type": "null"})
    rule = AnswerRule(json_grammar("f", schema))
    assert [can_write("[" * depth + "null" + "]" * depth, rule) for depth in (129, 130)] == [False, True]
