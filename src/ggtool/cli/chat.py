"""`ggtool chat`."""

import logging
import sys
from collections.abc import Iterator

from ggtool.cli.options import takes_settings
from ggtool.recipe.schema import Settings

log = logging.getLogger(__name__)


def _user_lines() -> Iterator[str]:
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        log.info("Type a message. Ctrl-D leaves.")
    while True:
        print("> " * is_terminal, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline()):
            return
        if text := line.decode("utf-8-sig", errors="replace").strip():
            yield text


@takes_settings("Model", "Runtime", "Drafting", "Sampling")
def chat(settings: Settings) -> None:
    """Chat with a model in the terminal, a line for each message."""
    from ggtool.workflows.conversation import Conversation
    from ggtool.workflows.loaded_model import load_model
    from ggtool.workflows.model_file import open_model_file

    conversation = Conversation(load_model(open_model_file(settings), settings))
    for line in _user_lines():
        is_thinking = False
        for thought, answer in conversation.say(line):
            is_thinking |= bool(thought)
            if is_thinking and answer:
                thought, is_thinking = thought + "\n\n", False
            print(thought, end="", file=sys.stderr, flush=True)
            print(answer, end="", flush=True)
        print(flush=True)
