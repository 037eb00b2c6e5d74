"""`ggtool chat` on a terminal."""

import io
import re
from dataclasses import replace

from rich.console import Console
from support.chats import Script
from support.files import TRUNK

from ggtool.chat.conversation import Conversation
from ggtool.chat.terminal import run_in_terminal
from ggtool.formats.gguf_read import read_gguf
from ggtool.prepare.loaded_model import load_model
from ggtool.recipe.schema import Settings


def test_the_thought_is_folded_and_the_text_cannot_drive_the_terminal(monkeypatch):
    model = load_model(read_gguf(TRUNK), Settings(backend="cpu", threads=1, ctx_size=256, spec_type="none"))
    submit, script = model.engine.submit, "<think>my three words</think>[b]One\x1b]0;title\x07\nTwo"
    model.engine.submit = lambda request, emit: submit(
        replace(request, constraint=Script(script, model.masks, None)), emit
    )
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n" + "~" * 300 + "\n/thought\n"))
    screen, conversation = io.StringIO(), Conversation(model)
    run_in_terminal(conversation, Console(file=screen, width=200))
    _, *lines = filter(None, screen.getvalue().splitlines())
    assert lines[:3] == ["[reasoning, 3 words]", "[b]One]0;title", "Two"]
    assert re.fullmatch(r"[\d.]+ tok/s \| KV \d+ fast \+ 0 slow", lines[3])
    assert "no room for a reply" in lines[4] and lines[5:] == ["my three words"] and len(conversation.messages) == 2
