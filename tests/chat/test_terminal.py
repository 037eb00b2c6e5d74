"""`ggtool chat` on a terminal."""

import base64
import io
import json
import re
import sys
from dataclasses import replace
from unittest.mock import Mock

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput
from rich.console import Console
from support.chats import Script, user
from support.files import ENCODER, TRUNK
from support.images import noise, saved

from ggtool.chat import line_editor
from ggtool.chat.conversation import Conversation
from ggtool.chat.local_model import LocalModel
from ggtool.chat.terminal import COMMANDS, run_in_terminal
from ggtool.recipe.schema import Settings
from ggtool.resolve.loaded_model import load_model
from ggtool.resolve.resolved import resolve
from ggtool.text import image_marks

LEFT, CTRL_C, CTRL_D = "\x1b[D", "\x03", "\x04"
HEADER = {"format": "ggtool conversation", "version": 1}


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
    run_in_terminal(Conversation(LocalModel(model), system), Console(file=screen, width=400), messages)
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
    assert lines[:2] == ["It goes with the next message, as 32 tokens.", "absent.png: No such file or directory"]
    assert [prompt.count("<|vision_end|>") for prompt in prompts] == [1, 1, 0] and "<|vision_end|>One" in prompts[1]
    assert f"{path}: this model reads only text; for images, load it with --vision" in chat("Yes", typed[:1])[0][0]


def test_retry_replaces_the_reply_and_asks_again_what_failed():
    typed = ["/retry", "One", "/retry", "~" * 300, "/retry", "Two"]
    lines, (first, again, second) = chat("Yes", typed, reasoning="off")
    assert lines[0] == "There is no message to ask again." and again == first
    assert sum("no room for a reply" in line for line in lines) == 2
    assert (second.count("One"), second.count("Yes"), second.count("~")) == (1, 1, 0)


def test_a_saved_conversation_goes_on_as_if_it_had_never_stopped(tmp_path):
    (shot := tmp_path / "shot.png").write_bytes(saved(noise(0)))
    path, script, settings = tmp_path / "my chat.json", "<think>hm</think>Yes", {"mmproj": str(ENCODER)}
    _, prompts = chat(script, [f"/image {shot}", "één\nx", f"/save {path}", "Two"], "Be brief.", **settings)
    image = {"url": "data:image/png;base64," + base64.b64encode(shot.read_bytes()).decode()}
    assert json.loads(path.read_bytes()) == HEADER | {
        "title": "één x",
        "model": TRUNK.name,
        "messages": [
            {"role": "system", "content": "Be brief."},
            user([{"type": "image_url", "image_url": image}, {"type": "text", "text": "één\nx"}]),
            {"role": "assistant", "content": "Yes", "reasoning_content": "hm"},
        ],
    }
    lines, resumed = chat(script, [f"/load '{path}'", "/retry", "Two", "/save"], "Be long.", **settings)
    assert lines[:2] == ["Loaded 2 messages.", "Yes"] and resumed == prompts
    assert len(json.loads(path.read_bytes())["messages"]) == 5
    assert "This model cannot see their images." in chat(script, [f"/load {path}"])[0][0]


def test_save_replaces_only_an_earlier_state_of_the_same_conversation(tmp_path):
    notes, mine, cleared = (tmp_path / name for name in ("notes", "mine", "cleared"))
    notes.write_text("keep")

    def typed():
        yield from (f"/save {mine}", "One", "/save", f"/save {notes}", f"/save {mine}")
        mine.write_text("edited")
        yield from ("/save", f"/save {cleared}", "/clear", "Two", f"/save {cleared}", f"/save {tmp_path}/no/folder")

    screen = "".join(chat("Yes", typed(), reasoning="off")[0])
    assert (notes.read_text(), mine.read_text(), json.loads(cleared.read_text())["title"]) == ("keep", "edited", "One")
    for said in ("nothing to save yet", "/save FILE writes", "notes: it exists", "mine: it has changed", "not exist"):
        assert said in screen


def test_a_file_that_cannot_be_loaded_is_named_and_changes_nothing(tmp_path):
    link = {"type": "image_url", "image_url": {"url": "http://example.invalid/a.png"}}
    documents = {
        "broken JSON": "{",
        'its "format" is not': json.dumps([user("a")]),
        "its version is 2, and this ggtool reads 1": json.dumps(HEADER | {"version": 2}),
        'no list of "messages"': json.dumps(HEADER),
        "message 2: its role must be": json.dumps(HEADER | {"messages": [user("a"), {"role": "system"}]}),
        "message 1: its content must be": json.dumps(HEADER | {"messages": [user(5)]}),
        "message 1: a part must be": json.dumps(HEADER | {"messages": [user([link])]}),
    }
    for index, text in enumerate(documents.values()):
        (tmp_path / str(index)).write_text(text)
    loads = [f"/load {tmp_path / str(index)}" for index in range(len(documents) + 1)]
    lines, prompts = chat("Yes", ["One", *loads, "Two"], "Be brief.", reasoning="off")
    assert all(problem in " ".join(lines) for problem in (*documents, "No such file"))
    assert "Be brief." in prompts[1] and "One" in prompts[1]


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
