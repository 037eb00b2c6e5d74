"""`ggtool chat` on a terminal."""

import io
import re
import sys
from dataclasses import replace
from unittest.mock import Mock

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput
from rich.console import Console
from support.chats import Script
from support.files import ENCODER, TRUNK
from support.images import noise, saved

from ggtool.chat import line_editor
from ggtool.chat.conversation import Conversation
from ggtool.chat.terminal import COMMANDS, run_in_terminal
from ggtool.recipe.schema import Settings
from ggtool.resolve.loaded_model import load_model
from ggtool.resolve.resolved import resolve
from ggtool.text import image_marks

LEFT, CTRL_C, CTRL_D = "\x1b[D", "\x03", "\x04"


def chat(script, messages, system="", **settings):
    """The lines of the screen after the greeting, and each prompt that the model read."""
    model = load_model(
        resolve(Settings(str(TRUNK), backend="cpu", threads=1, ctx_size=256, spec_type="none", **settings))
    )
    submit, prompts, screen = model.engine.submit, [], io.StringIO()

    def submit_with_script(request, emit):
        prompts.append(image_marks.decode(model.tokenizer, request.prompt))
        return submit(replace(request, constraint=Script(script, model.masks, None)), emit)

    model.engine.submit = submit_with_script
    run_in_terminal(Conversation(model, system), Console(file=screen, width=200), messages)
    return list(filter(None, screen.getvalue().splitlines()))[1:], prompts


def test_the_thought_is_folded_and_the_text_cannot_drive_the_terminal():
    script = "<think>my three words</think>[b]One\x1b]0;title\x07\nTwo"
    lines, prompts = chat(script, ["Hello", "~" * 300, "/thought", "Again"])
    assert lines[:3] == ["[reasoning, 3 words]", "[b]One]0;title", "Two"]
    assert re.fullmatch(r"[\d.]+ tok/s \| KV \d+ fast \+ 0 slow", lines[3])
    assert "no room for a reply" in lines[4] and lines[5] == "my three words"
    assert "Hello" in prompts[-1] and "~" not in prompts[-1]


def test_commands_are_obeyed_and_never_reach_the_model():
    typed = ["One", "/help", "/hlep", " ", "/clear", "/system Be\nkind.", "/tmp is full", "/exit", "Unread"]
    lines, (first, second) = chat("A long reply", typed, "Be brief.", n_predict=2, reasoning="off")
    assert "system\nBe brief." in first and "[the reply was cut at the limit of -n]" in lines
    assert "system\nBe\nkind." in second and "/tmp is full" in second and "One" not in second
    assert {*COMMANDS, "Ctrl-C"} <= {line.split()[0] for line in lines}
    assert "There is no command /hlep; /help lists them." in lines


def test_an_image_goes_with_the_next_message_and_stays_until_the_chat_is_cleared(tmp_path):
    (path := tmp_path / "my shot.png").write_bytes(saved(noise(0)))
    typed = [f"/image '{path}'", "/image absent.png", "One", "Two", f"/image {path}", "/clear", "Three"]
    lines, prompts = chat("Yes", typed, mmproj=str(ENCODER), reasoning="off")
    assert lines[:2] == ["It goes with the next message, as 9 tokens.", "absent.png: No such file or directory"]
    assert [prompt.count("<|vision_end|>") for prompt in prompts] == [1, 1, 0] and "<|vision_end|>One" in prompts[1]
    assert "start the chat with --vision" in chat("Yes", typed[:1])[0][0]


@pytest.fixture
def history(tmp_path, monkeypatch):
    path = tmp_path / "state" / "chat-history"
    monkeypatch.setattr(line_editor, "history_file", lambda: path)
    return path


def messages_from(keys, keeps_history=True):
    with create_pipe_input() as keyboard, create_app_session(keyboard, DummyOutput()):
        keyboard.send_text(keys + CTRL_D)
        return list(line_editor.typed_messages(COMMANDS, keeps_history))


def test_lines_can_be_edited_pasted_and_dropped(history):
    keys = f"ac{LEFT}b\r" + "See:\x1b[200~x\r\n\ty\r\x1b[201~z\r" + f"no{CTRL_C}" + "1\x1b\r2\n"
    assert messages_from(keys, keeps_history=False) == ["abc", "See:x\n\ty\nz", "1\n2"]
    assert not history.parent.exists()


def test_a_request_to_stop_ends_the_chat_where_the_key_ctrl_c_does_not(monkeypatch):
    monkeypatch.setattr(line_editor.PromptSession, "prompt", Mock(side_effect=[KeyboardInterrupt, EOFError]))
    with pytest.raises(KeyboardInterrupt):
        messages_from("", keeps_history=False)


def test_the_history_outlives_the_chat_and_is_private(history):
    messages_from("één\x1b\rtwo\r")
    assert list(line_editor._PrivateHistory(history).load_history_strings()) == ["één\ntwo"]
    if sys.platform != "win32":  # where the profile's folder is private already
        assert (history.stat().st_mode & 0o777, history.parent.stat().st_mode & 0o777) == (0o600, 0o700)


def test_a_history_that_cannot_be_kept_costs_one_warning(history, caplog):
    history.mkdir(parents=True)
    assert messages_from("a\rb\r") == ["a", "b"]
    assert caplog.text.count("the history will not be kept") == 1
