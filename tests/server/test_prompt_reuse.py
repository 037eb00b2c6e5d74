"""The prompt cache and saved slots as a client sees them: the grafted model, the 27B's chat format and one slot."""

import json
import random

import pytest
from support.chats import user
from support.platforms import link_or_skip
from support.processes import post, server

CHAT = "/v1/chat/completions"


def words(n_tokens, seed):
    return "".join(random.Random(seed).choices("~^|`", k=n_tokens))  # a token each


@pytest.fixture(scope="module")
def flags(grafted, flagship_template, tmp_path_factory):
    model = ("-m", grafted, "--backend", "cpu", "-t", 1, "-c", 32768, "--spec-type", "draft-mtp", "--temp", 0)
    return (
        *model,
        "--chat-template-file",
        flagship_template,
        "--slot-save-path",
        tmp_path_factory.mktemp("a") / "slots",
    )


@pytest.fixture(scope="module")
def http(flags):
    with server(*flags) as client:
        yield client


def ask(http, messages, **body):
    reply = post(http, CHAT, messages=messages, max_tokens=24, grammar="root ::= [a-z]{30}", logprobs=True, **body)
    return reply["choices"][0], reply["timings"]


def n_tokens(http, messages):
    return post(http, "/v1/messages/count_tokens", messages=messages)["input_tokens"]


@pytest.mark.parametrize("sends_thought", [True, False])
def test_the_next_turn_and_an_edit_read_little(http, sends_thought):
    first = [user(words(3000, 0))]
    message = ask(http, first)[0]["message"]
    assert message["reasoning_content"]
    ask(http, [user("A title, please.")])
    history = [*first, message if sends_thought else {"role": "assistant", "content": message["content"]}]
    warm, timings = ask(http, [*history, user(words(50, 1))])
    n_new = timings["cache_n"] + timings["prompt_n"] - n_tokens(http, first)
    assert timings["prompt_n"] <= n_new + 32 and timings["draft_n"] > 0

    if sends_thought:
        edit = ask(http, [user(first[0]["content"][:-100] + "!" + words(99, 2))])[1]
        assert 100 <= edit["prompt_n"] <= 1200
    else:
        cold, timings = ask(http, [*history, user(words(50, 1))], cache_prompt=False)
        assert (cold, timings["cache_n"]) == (warm, 0)


def test_a_retry_keeps_the_work_that_was_done(http):
    body = {"prompt": words(20_000, 3), "n_predict": 1, "stream": True, "return_progress": True}

    def progress_once(is_far_enough):
        with http.stream("POST", "/completion", json=body) as response:
            chunks = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))
            return next(filter(is_far_enough, (chunk["prompt_progress"] for chunk in chunks)))

    assert progress_once(lambda progress: progress["processed"] >= 2000)["cache"] == 0
    assert progress_once(lambda _: True)["cache"] >= 2000


def test_no_unsent_token_stays_in_the_slot(http):
    text = post(http, "/completion", prompt="The river", n_predict=30)["content"]
    for start in range(8, 14):
        reply = post(http, "/completion", prompt="The river", n_predict=30, stop=[text[start : start + 6]])
        n_held = post(http, "/slots/0?action=erase")["n_erased"]
        assert (reply["stop_type"], n_held) == ("word", reply["tokens_evaluated"] + reply["tokens_predicted"] - 1)


def test_a_saved_slot_continues_after_a_restart(http, flags):
    first = [user(words(300, 4))]
    history = [*first, ask(http, first)[0]["message"], user("And?")]
    saved = post(http, "/slots/0?action=save", filename="é 1.bin")
    expected, expected_timings = ask(http, history)
    with server(*flags) as restarted:
        ask(restarted, [user("a")])  # a draft does not wait for a grammar's worker that is still starting
        restored = post(restarted, "/slots/0?action=restore", filename="é 1.bin")
        reply, timings = ask(restarted, history)
    assert (restored["n_restored"], restored["n_read"]) == (saved["n_saved"], (flags[-1] / "é 1.bin").stat().st_size)
    assert reply == expected and timings["cache_n"] >= 300
    assert [timings[key] - expected_timings[key] for key in ("draft_n", "draft_n_accepted")] == [0, 0]


@pytest.mark.parametrize("name", ["../a", "a/b", "a\\b", "C:a", "..", "", "a\0", "a" * 300, "link"])
def test_a_file_name_cannot_leave_the_folder(http, flags, name):
    folder = flags[-1]
    if name == "link":
        link_or_skip(folder / name, folder.parent / "a")
    for action in ("save", "restore"):
        assert http.post(f"/slots/0?action={action}", json={"filename": name}).json()["error"]["param"] == "filename"
    assert list(folder.parent.iterdir()) == [folder]


def test_a_missing_or_foreign_file_is_a_400(http, flags):
    (flags[-1] / "foreign").write_bytes(b"not a slot")
    for name in ("absent", "foreign"):
        assert http.post("/slots/0?action=restore", json={"filename": name}).status_code == 400
