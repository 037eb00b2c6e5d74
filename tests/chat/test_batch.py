"""`ggtool batch`. `tests/soak/test_batches.py` has it at full size, with real kills."""

import json
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
from support.chats import WEATHER, user
from support.costly_requests import costly_inputs
from support.processes import post

from ggtool import system
from ggtool.chat.batch import job
from ggtool.chat.batch.prompts import Prompts
from ggtool.errors import GgtoolError, RequestError
from ggtool.formats import typed_text

TOOL = {"type": "function", "function": {"name": "weather", "parameters": WEATHER}}
REQUESTS = [
    {"prompt": "A long one", "max_tokens": 60, "ignore_eos": True},
    {"id": "é", "messages": [user("Two")], "temperature": 1.5, "seed": 3, "stream": True, "top_k": None},
    {"id": 0, "prompt": "Three", "reasoning": False, "logprobs": True, "max_tokens": 2},
    {"prompt": "Four", "reasoning": False, "tools": [TOOL], "tool_choice": "required", "max_tokens": 90},
    {"prompt": "Five", "reasoning": False, "grammar": 'root ::= "yes" | "no"'},
    *({"prompt": f"Count to {n}"} for n in range(4)),
]
HEAD = b'{"id": 2, "input_hash": "v1:'


@pytest.fixture
def files(tmp_path):
    prompts, answers = tmp_path / "prompts.jsonl", tmp_path / "answers.jsonl"

    def write(requests):
        prompts.write_text("".join(json.dumps(each) + "\n" for each in requests), "utf-8")

    def read():
        return [json.loads(line) for line in answers.read_text("ascii").splitlines()]

    write({"prompt": text} for text in "abc")
    flags = ["-i", prompts, "-o", answers]
    return SimpleNamespace(prompts=prompts, answers=answers, write=write, read=read, flags=flags)


def essence(answer):
    """What does not depend on the prompt cache, or on a call's random id."""
    calls = [call["function"] for call in answer.get("tool_calls", ())]
    counts = answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]
    return answer["content"] or "", answer.get("reasoning_content", ""), calls, answer["finish_reason"], counts


def alone(http, request):
    body = {"messages": [user(request.get("prompt"))]} | request | {"stream": False}
    reply = post(http, "/v1/chat/completions", **body)
    return essence(reply | reply["choices"][0] | reply["choices"][0]["message"])


@pytest.mark.parametrize("is_local", [True, False])
def test_each_line_gets_the_answer_that_it_gets_alone_in_the_inputs_order(http, command, files, is_local):
    files.write(REQUESTS)
    where = [*http.local_chat_flags, "-np", 4] if is_local else http.flags
    assert json.loads(command("batch", *where, *files.flags, "--json")) == {"lines": 9, "errors": 0}
    answers = files.read()
    assert [answer["id"] for answer in answers] == [1, "é", 0, 4, 5, 6, 7, 8, 9]
    assert list(map(essence, answers)) == [alone(http, request) for request in REQUESTS]
    assert len(answers[2]["logprobs"]["content"]) == 2 and answers[3]["tool_calls"][0]["function"]["name"] == "weather"
    assert answers[4]["content"] in ("yes", "no")


def test_every_slot_stays_busy_behind_a_slow_line_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(job, "MAX_AHEAD", 10)
    futures, widths = [], []

    def wait(running):
        widths.append(len(running))
        running[-1].set_result({})  # so the first line ends last

    model = SimpleNamespace(submit=lambda body: futures.append(Future()) or futures[-1], wait=wait)
    outcomes = job._in_order(model, ((number, {}) for number in range(20)), 3)
    assert next(outcomes)[0] == 0 and len(futures) == 10 and widths == [3] * 8 + [2, 1]
    assert [number for number, _ in outcomes] == list(range(1, 20))


@pytest.mark.parametrize("is_local", [True, False])
def test_a_bad_line_costs_only_itself_and_the_exit_code_says_so(http, command, files, monkeypatch, is_local):
    monkeypatch.setattr(typed_text, "MAX_CHARACTERS", 20_000)
    bad = {
        b'{"prompt": "a",}': "broken JSON at column",
        b'{"prompt": "caf\xe9"}': "not UTF-8",
        b'"a"': "must be a JSON object",
        b'{"id": NaN, "prompt": "a"}': "a number that JSON cannot hold",
        b'{"text": "a"}': "either `prompt` or `messages`",
        b'{"prompt": ["a"]}': "prompt: it must be text",
        b'{"prompt": "a", "n": 2}': "n: a line has one answer",
        b'{"prompt": "a", "temperature": -1}': "temperature: Input should be greater",
        b'{"messages": [{"role": "boss"}]}': "messages.0.role: ",
        b'{"prompt": "a", "grammar": "root ::= ("}': "grammar: ",
        b'{"prompt": "%s"}' % (b"~" * 9000): "no room for a reply",
        b'{"prompt": "%s"}' % (b"~" * 50_000): "longer than the limit of 20,000",
    }
    files.prompts.write_bytes(b"\n".join([*bad, b"", b'{"prompt": "a"}']))
    arguments = ["batch", *(http.local_chat_flags if is_local else http.flags), *files.flags]
    command(*arguments, expect=3)
    *errors, good = files.read()
    assert [problem in each["error"] for problem, each in zip(bad.values(), errors, strict=True)] == [True] * len(bad)
    assert (good["id"], essence(good)) == (len(bad) + 2, alone(http, {"prompt": "a"}))
    if not is_local:
        assert json.loads(command(*arguments, "--json", expect=3)) == {"lines": 13, "errors": 12}


def test_a_grammar_that_would_overflow_this_process_stack_costs_no_other_line(http, command, files):
    _, _, chained = next(costly_inputs())
    files.write([chained | {"reasoning": False}, {"prompt": "a"}])
    command("batch", *http.local_chat_flags, *files.flags)
    assert files.read()[0]["content"].startswith("{") and essence(files.read()[1]) == alone(http, {"prompt": "a"})


def test_a_bad_flag_stops_the_batch_before_any_line(http, command, files):
    with pytest.raises(RequestError, match="grammar: "):
        command("batch", *http.flags, *files.flags, "--grammar", "root ::= (")
    assert files.read() == []


@pytest.mark.parametrize(
    ("name", "data", "prompts"),
    [
        ("a.txt", '\ufeff{x} one \r\n\r\n{"prompt": "é"}\r3'.encode(), ["{x} one", '{"prompt": "é"}', "3"]),
        ("a.txt", b'\n{"id": 1, "prompt": "a\\nb"}\n', ["a\nb"]),
        ("a.txt", b'{"a record": 1}', ['{"a record": 1}']),
        ("a.jsonl", '{"prompt": "a\u2028b"}'.encode(), ["a\u2028b"]),
    ],
)
def test_a_file_is_plain_text_unless_its_name_or_first_line_says_otherwise(tmp_path, name, data, prompts):
    (tmp_path / name).write_bytes(data)
    lines, system = Prompts(tmp_path / name, "Be brief.", {}), {"role": "system", "content": "Be brief."}
    assert [body for _, body in lines] == [{"messages": [system, user(prompt)]} for prompt in prompts]
    assert lines.count() == len(prompts)


def test_a_lines_own_system_prompt_wins(files):
    own = [{"role": "system", "content": "Mine."}, user("a")]
    files.write([{"messages": own}, {"prompt": "a", "system": "Mine."}])
    assert [body for _, body in Prompts(files.prompts, "Be brief.", {})] == [{"messages": own}] * 2


def test_the_hash_of_a_line_is_what_stored_answers_hold(files):
    files.write([{"id": "x", "prompt": "é"}])
    ((label, _),) = Prompts(files.prompts, "Be brief.", {"top_k": 1, "seed": 2})
    assert label.input_hash == "v1:7fc62894a7246689"


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        ("a\nb".encode("utf-16"), "not UTF-8"),
        (b'[\n{"prompt": "a"}\n]', "on a line of its own"),
        (b'[{"prompt": "a"}]', "on a line of its own"),
        (b"\n \n", "it holds no prompt"),
    ],
)
def test_a_file_with_no_usable_line_is_refused_before_a_model_loads(command, files, data, problem):
    files.prompts.write_bytes(data)
    with pytest.raises(GgtoolError, match=problem):
        command("batch", "absent.gguf", *files.flags)
    assert not files.answers.exists()


def test_a_run_resumes_from_wherever_its_output_was_cut(http, command, files, proxy):
    arguments = ["batch", "--url", proxy.url, *files.flags, "-n", 2]
    command(*arguments)
    whole, expected = files.answers.read_bytes(), [(each["id"], essence(each)) for each in files.read()]
    second = whole.index(HEAD)
    for kept, n_missing in (
        (whole[:3], 3),
        (whole[:second], 2),
        (whole[: second + 9] + bytes(99), 2),
        (whole[:-1], 1),
        (whole, 0),
    ):
        files.answers.write_bytes(kept), proxy.paths.clear()
        command(*arguments)
        assert [(each["id"], essence(each)) for each in files.read()] == expected
        assert proxy.paths.count("/v1/chat/completions") == n_missing
    files.write({"prompt": text} for text in "abcd")
    command(*arguments)
    assert files.answers.read_bytes().startswith(whole) and len(files.read()) == 4


def test_an_output_that_is_not_this_batchs_is_left_alone(http, command, files):
    command("batch", *http.flags, *files.flags)
    whole = files.answers.read_bytes()

    def refusal(answers=whole, prompts="abc", flags=()):
        files.answers.write_bytes(answers), files.write({"prompt": text} for text in prompts)
        with pytest.raises(GgtoolError) as caught:
            command("batch", *http.flags, *files.flags, *flags)
        assert files.answers.read_bytes() == answers
        return str(caught.value)

    assert "its line 2 does not answer line 2 of the input" in refusal(prompts="axc")
    assert "more answers than the input's 2 prompts" in refusal(prompts="ab")
    assert "a flag has changed" in refusal(flags=["--temp", 1]) and "changed" in refusal(flags=["--system", "s"])
    assert "from other.gguf, and not" in refusal(whole.replace(b"bonsai-tiny", b"other"))
    assert "from another version" in refusal(whole.replace(b"v1:", b"v2:"))
    for foreign in (b"notes with no line end", b'{"id": 1}', b'{"id": 1}\n', b"\n", whole[: whole.index(HEAD)] + b"x"):
        assert "is not an answer from `ggtool batch`" in refusal(foreign)
    assert "would overwrite an input" in refusal(flags=["-o", files.prompts])
    with files.answers.open("ab") as other:
        assert system.try_lock(other) and "another batch is writing it" in refusal()


def test_a_server_that_is_busy_or_restarts_costs_no_line(http, command, files, proxy, monkeypatch):
    monkeypatch.setattr("ggtool.chat.served_model.time.sleep", lambda seconds: None)
    arguments = ["batch", "--url", proxy.url, *files.flags, "-np", 1]
    proxy.faults += [503, b"", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{", 500, 502, 429, None, 401]
    with pytest.raises(GgtoolError, match="the API key"):
        command(*arguments)
    assert [essence(each) for each in files.read()] == [alone(http, {"prompt": "a"})]

    monkeypatch.setattr("ggtool.cli.batch.PATIENCE_SECONDS", 0)
    proxy.faults += [503]
    with pytest.raises(GgtoolError, match="the status 503"):
        command(*arguments)
    assert len(files.read()) == 1

    proxy.faults += [b'HTTP/1.0 200 OK\r\n\r\n{"model": "other"}']
    with pytest.raises(GgtoolError, match="now serves other, and not"):
        command(*arguments)

    proxy.faults += [500] * 3
    command(*arguments, expect=3)
    assert ["failed on it 3 times" in each.get("error", "") for each in files.read()] == [False, True, False]
