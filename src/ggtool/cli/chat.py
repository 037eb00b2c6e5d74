"""`ggtool chat`."""

import sys
from collections.abc import Iterator
from itertools import chain

from ggtool.cli.options import takes_settings
from ggtool.recipe.schema import Settings


def _user_lines() -> Iterator[str]:
    while True:
        print("> " * sys.stdin.isatty(), end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline()):
            return
        if text := line.decode("utf-8-sig", errors="replace").strip():
            yield text


@takes_settings("Model", "Runtime", "Drafting", "Sampling", "Chat")
def chat(settings: Settings) -> None:
    """Chat with a model in the terminal, a line for each message."""
    from ggtool.chat.conversation import Conversation
    from ggtool.prepare.loaded_model import load_model
    from ggtool.prepare.model_file import open_model_file

    conversation = Conversation(load_model(open_model_file(settings), settings))
    if sys.stdin.isatty() and sys.stdout.isatty():
        from rich.console import Console

        from ggtool.chat.terminal import run_in_terminal

        return run_in_terminal(conversation, Console())
    for line in _user_lines():
        was_thinking = False
        for kind, text in chain.from_iterable(conversation.say(line)):
            if was_thinking and kind != "thought":
                print("\n", file=sys.stderr, flush=True)
            was_thinking = kind == "thought"
            print(text, end="", file=sys.stderr if was_thinking else sys.stdout, flush=True)
        print(flush=True)
