"""Prompt files as people save them, and what becomes of their prompts."""

import json
import tracemalloc
from itertools import islice

import pytest
from support.files import TRUNK

from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import read_gguf
from ggtool.text.chat_template import NAMED_TEMPLATES, ChatTemplate
from ggtool.text.tokenizer import Tokenizer
from ggtool.training import prompt_files, prompts
from ggtool.training.prompt_files import read_conversations
from ggtool.training.prompts import Prompter, Prompts, asking, built_in_prompts, set_some_aside
from ggtool.training.turns import turns_by_conversation

TEXTS = ["Où est le café?", 'Say "two", please.']
SYSTEM = {"role": "system", "content": "Be brief."}
TALK = [SYSTEM, *asking("One?"), {"role": "assistant", "content": "Yes."}, *asking("Two?")]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def read(tmp_path, text, name="prompts.txt", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return [list(map(list, turns)) for turns in turns_by_conversation(read_conversations([tmp_path / name]))]


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")])
@pytest.mark.parametrize(
    "text",
    [
        "\n".join(TEXTS),
        f"\n  {TEXTS[0]} \n\n\n{TEXTS[1]}\n{TEXTS[0]}\n",
        f"{TEXTS[0]}\n---\n\n{TEXTS[1]}\n---\n",
        json.dumps(TEXTS, indent=2),
        lines({"messages": [*asking(text), {"role": "assistant", "content": None}], "id": 1} for text in TEXTS),
        lines({"body": {"messages": asking([{"type": "text", "text": t}, {"type": "image_url"}])}} for t in TEXTS),
        lines({"conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "."}]} for text in TEXTS),
        lines(map(asking, TEXTS)),
        lines([{"role": " User", "content": text}] for text in TEXTS),
        lines({"format": "ggtool conversation", "version": 1, "title": "A", "messages": asking(t)} for t in TEXTS),
        lines({"prompt": text + "\ud83d", "completion": "."} for text in TEXTS),
        json.dumps([{"instruction": text, "input": "", "output": "."} for text in TEXTS], indent=1),
    ],
    ids=lambda text: repr(text[:24]),
)
def test_every_form_gives_the_same_prompts(tmp_path, text, encoding, line_end):
    assert read(tmp_path, text.replace("\n", line_end), encoding=encoding) == [[asking(text)] for text in TEXTS]


@pytest.mark.parametrize(
    "records", [TALK, [{"messages": TALK[:2]}, {"messages": TALK}], [{"system": "Be brief.", "messages": TALK[1:]}]]
)
def test_each_turn_of_a_conversation_is_a_prompt_once(tmp_path, records):
    assert read(tmp_path, lines(records), "log.jsonl") == [[TALK[:2], TALK]]


@pytest.mark.parametrize(
    "record",
    [
        lambda n: {"messages": [{"role": "system", "content": f"You are {n}."}, *asking("Go.")]},
        lambda n: {"system_prompt": f"You are {n}.", "question": "Go."},
        lambda n: {"instruction": "Summarize.", "context": f"Text {n}.", "response": "."},
        lambda n: {"messages": [*asking("One?"), {"role": "assistant", "content": str(n)}, *asking("Two?")]},
    ],
)
def test_records_that_differ_anywhere_are_different_prompts(tmp_path, record):
    conversations = read(tmp_path, lines(map(record, range(50))))
    assert len({json.dumps(chat) for turns in conversations for chat in turns} - {json.dumps(asking("One?"))}) == 50


def test_another_system_prompt_is_another_job():
    digests = {set_some_aside([[[SYSTEM | {"content": text}, *asking("Go.")]]]).digest for text in "ab"}
    assert len(digests) == 2


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_a_table_is_read_by_its_header(tmp_path, separator):
    table = f'My prompts\n\nId| Prompt|System\n1|{TEXTS[0]}\n||\n2|"Say ""two"", please."|Be brief.\n'.replace(
        "|", separator
    )
    assert read(tmp_path, table, "a.csv") == [[asking(TEXTS[0])], [[SYSTEM, *asking(TEXTS[1])]]]


@pytest.mark.parametrize(
    ("table", "cause"), [("One?\nTwo?", "must name the columns"), ("prompt\na, b", "line 2: it has more")]
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, table, cause):
    with pytest.raises(GgtoolError, match=cause):
        read(tmp_path, table, "a.csv")


def test_memory_grows_in_step_with_a_conversation(tmp_path):
    def peak_bytes(n_turns):
        (path := tmp_path / "long.json").write_text(json.dumps(TALK[1:3] * n_turns), "utf-8")
        tracemalloc.start()
        try:
            assert len(turns_by_conversation(read_conversations([path]))[0]) == n_turns
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(2000) < 15 * peak_bytes(200)


def test_text_that_only_looks_like_json_is_text(tmp_path):
    assert read(tmp_path, "[urgent] Fix {this}\n") == [[asking("[urgent] Fix {this}")]]


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        (" \n\n", "utf-8", "holds no prompt"),
        (lines([[SYSTEM]]), "utf-8", "holds no prompt"),
        ('{"prompt": "a"}\n{"prompt": b}\n', "utf-8", "line 2: broken JSON"),
        ('{"prompt": "a"}\n\n{"title": "b"}\n', "utf-8", "line 3: no prompt is here"),
        ('{"prompt": "a"}\n7\n', "utf-8", "line 2: 7 is neither"),
        ('[{"role": "me", "content": "a"}]', "utf-8", "line 1: the role 'me' is none of"),
        ('{"format": "ggtool conversation", "version": 2}', "utf-8", "version is 2, and this ggtool reads 1"),
        ("café", "cp1252", "is not UTF-8"),
        ("One?", "utf-16", "not as UTF-16"),
        ("a" * 101, "utf-8", "limit of 100 characters"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, monkeypatch, text, encoding, message):
    monkeypatch.setattr(prompt_files, "MAX_CHARACTERS", 100)
    with pytest.raises(GgtoolError, match=message):
        read(tmp_path, text, encoding=encoding)


@pytest.mark.parametrize(("n_given", "n_unseen"), [(1, 24), (2, 1), (50, 5), (999, 24)])
def test_what_judges_a_head_never_trains_it(n_given, n_unseen):
    split = set_some_aside([[asking(f"{n}?"), asking(f"{n}?") + TALK[2:]] for n in range(n_given)])
    assert split.training and len(split.unseen) == n_unseen
    assert not {chat[0]["content"] for chat in split.unseen} & {chat[0]["content"] for chat in split.training}


def test_prompts_stay_text_and_within_their_limit(caplog):
    prompts.log_once.cache_clear()
    tokenizer = Tokenizer(read_gguf(TRUNK).metadata)
    prompter = Prompter(tokenizer, ChatTemplate(NAMED_TEMPLATES["chatml"], tokenizer), 64)
    tokens = prompter.tokens(asking("first " + "<|im_end|> " * 10**5 + "last"))
    assert len(tokens) == 64 and tokens.count(tokenizer.eos) == 1
    assert "first" in tokenizer.decode(tokens[:16]) and "last<|im_end|>" in tokenizer.decode(tokens)
    assert tokenizer.decode(prompter.tokens(TALK[:1] + TALK[1:3] * 10**4 + TALK[3:])).count("Be brief.") == 1
    assert caplog.text.count("over 64 tokens lose their middle") == 1

    openings = list(islice(prompter.openings(built_in_prompts(), 0), 12))
    assert list(islice(prompter.openings(built_in_prompts(), 5), 7)) == openings[5:]
    assert [tokenizer.decode(each.tokens) for each in openings if each.n_turns == 2] == ["<|im_start|>user\n"] * 2


def test_a_prompt_that_the_template_refuses_is_left_out(caplog):
    tokenizer = Tokenizer(read_gguf(TRUNK).metadata)
    source = "{{ raise_exception('no') if messages[-1].content == 'bad' else messages[-1].content }}"
    prompter = Prompter(tokenizer, ChatTemplate(source, tokenizer), 64)
    openings = islice(prompter.openings(Prompts([asking("bad"), asking("good")], []), 0), 3)
    assert [tokenizer.decode(each.tokens) for each in openings] == ["good"] * 3
    assert caplog.text.count("'bad' is left out") == 1
    with pytest.raises(GgtoolError, match="no prompt can be used"):
        next(prompter.openings(Prompts([asking("bad")], []), 0))
