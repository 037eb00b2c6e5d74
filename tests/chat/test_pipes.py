"""`ggtool chat` in a shell script."""

import json

import pytest
from support.files import ENCODER, IMAGES, TRUNK

from ggtool.chat.conversation import Conversation
from ggtool.cli.app import app
from ggtool.errors import GgtoolError
from ggtool.formats import typed_text


@pytest.fixture
def chat(tmp_path, monkeypatch, capsys):
    """Runs the command with bytes on standard input. Returns its output, and each system prompt and message."""
    say = Conversation.say

    def run(piped, *arguments):
        said = []
        monkeypatch.setattr(Conversation, "say", lambda self, text: said.append((self.system, text)) or say(self, text))
        (tmp_path / "input").write_bytes(piped)
        with (tmp_path / "input").open(encoding="utf-8") as file:
            monkeypatch.setattr("sys.stdin", file)
            options = ["--backend", "cpu", "-t", "1", "-c", "256", "--temp", "0", "-n", "8", "--reasoning", "off"]
            app(["chat", str(TRUNK), *options, *arguments], standalone_mode=False)
        return capsys.readouterr().out, said

    return run


def test_one_message_takes_the_pipe_and_prints_only_the_answer(chat):
    saved_on_windows = "\ufeff  één\r\n\r\ntwo\r\n".encode()
    output, said = chat(saved_on_windows, "-p", "Summarize this", "--system", "Be brief.")
    assert said == [("Be brief.", "Summarize this\n\n  één\n\ntwo")]
    reply = json.loads(chat(b"Summarize this\n\n" + saved_on_windows[3:], "-p", "-", "-sys", "Be brief.", "--json")[0])
    assert reply["content"] and output == reply["content"] + "\n"
    assert (reply["stop_type"], reply["timings"]["predicted_n"]) == ("limit", 8)
    assert chat(b"", "-p", "Hello")[1] == [("", "Hello")]


def test_without_a_prompt_each_line_is_a_message(chat):
    output, said = chat(b"\xef\xbb\xbfOne\r\n\r\nTwo\rThree\r", "--json")
    assert said == [("", "One"), ("", "Two"), ("", "Three")]
    assert [json.loads(line)["role"] for line in output.splitlines()] == ["assistant"] * 3


def test_images_go_with_the_first_message_in_their_order(chat):
    def replies(piped, names, *arguments):
        images = [part for name in names for part in ("--image", str(IMAGES[name]))]
        output, _ = chat(piped, "--mmproj", str(ENCODER), "--image-max-tokens", "16", "--json", *images, *arguments)
        return [(reply["content"], reply["timings"]) for reply in map(json.loads, output.splitlines())]

    (text, first), (_, second) = replies(b"Look\nAgain\n", IMAGES)
    ((once, _),), ((_, plain),) = replies(b"", IMAGES, "-p", "Look"), replies(b"Look", ())
    assert once == text != replies(b"Look", reversed(IMAGES))[0][0]
    assert first["prompt_n"] - plain["prompt_n"] > 2 * 8 and second["prompt_n"] < first["prompt_n"]


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["--image", IMAGES["exact"]], "--image: for images, start the chat with --vision"),
        (["--mmproj", ENCODER, "--image", "absent.png"], "absent.png: No such file"),
        (["--mmproj", ENCODER, "--image", __file__], "test_pipes.py: it is not a PNG"),
    ],
)
def test_an_image_that_cannot_be_read_is_named(chat, arguments, problem):
    with pytest.raises(GgtoolError, match=problem):
        chat(b"Look", *map(str, arguments))


@pytest.mark.parametrize(
    ("piped", "prompt", "problem"),
    [
        ("notes".encode("utf-16"), "a", "standard input is not UTF-8"),
        (b"caf\xe9", "a", "standard input is not UTF-8"),
        (b"a" * 101, "a", "longer than the limit of 100"),
        (b" \n", "", "the message is empty"),
    ],
)
def test_bad_input_is_refused(chat, monkeypatch, piped, prompt, problem):
    monkeypatch.setattr(typed_text, "MAX_CHARACTERS", 100)
    with pytest.raises(GgtoolError, match=problem):
        chat(piped, "-p", prompt)
