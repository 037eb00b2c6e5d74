"""`ggtool chat`."""

import json
import logging
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from ggtool.cli.client import Source, SystemPrompt, takes_model
from ggtool.cli.options import Json
from ggtool.errors import GgtoolError
from ggtool.formats.typed_text import argument_text, read_typed_file, read_typed_lines

if TYPE_CHECKING:
    from ggtool.chat.conversation import Conversation

log = logging.getLogger(__name__)


def _user_lines() -> Iterator[str]:
    lines = read_typed_lines(None)
    while True:
        print("> " * sys.stdin.isatty(), end="", file=sys.stderr, flush=True)
        if (line := next(lines, None)) is None:
            return
        if line:
            yield line


def _only_message(prompt: str) -> str:
    parts = [] if prompt == "-" else [argument_text("--prompt", prompt)]
    if sys.stdin and (prompt == "-" or not sys.stdin.isatty()):  # a service may have closed it
        parts.append(read_typed_file(None).strip("\n"))
    if not (message := "\n\n".join(part for part in parts if part.strip())):
        raise GgtoolError("the message is empty: give --prompt some text, or pipe some in")
    return message


def _print_reply(conversation: "Conversation", message: str) -> None:
    from ggtool.chat.model import without_controls

    def show(text: str, file: TextIO) -> None:
        if text:
            print(without_controls(text) if file.isatty() else text, end="", file=file, flush=True)

    is_thinking = False
    for thought, answer in conversation.say(message):
        show(thought, sys.stderr)
        if answer and is_thinking:
            show("\n\n", sys.stderr)
        show(answer, sys.stdout)
        is_thinking = not answer and (is_thinking or bool(thought))
    print(flush=True)
    if conversation.cut_short:
        log.info("%s", conversation.cut_short)


def _print_reply_as_json(conversation: "Conversation", message: str) -> None:
    for _ in conversation.say(message):
        pass
    print(json.dumps({"role": "assistant", **vars(conversation.reply)}), flush=True)


@takes_model("Model", "Runtime", "Drafting", "Images", "Sampling", "Output", "Chat")
def chat(
    source: Source,
    prompt: Annotated[
        str | None,
        typer.Option("--prompt", "-p", metavar="TEXT", help="Answer this and exit. Piped input is added to it."),
    ] = None,
    system: SystemPrompt = "",
    images: Annotated[
        list[str] | None,
        typer.Option("--image", metavar="FILE", help="An image for the first message. It may be repeated."),
    ] = None,
    keeps_history: Annotated[
        bool, typer.Option("--history/--no-history", help="Keep typed messages for the Up key of later chats.")
    ] = True,
    as_json: Json = False,
) -> None:
    """Chat with a model in the terminal, or answer one message.

    Without -p, each piped line is a message. In a terminal, /help lists the chat's commands.

    Examples:
        ggtool chat --recipe demo
        ggtool chat --url localhost:8080
        cat notes.txt | ggtool chat model.gguf -p "Summarize this"
    """
    from ggtool.chat.conversation import Conversation, image_part

    # Before the model loads, so that bad input is refused at once.
    if images and not (source.link or source.settings.vision or source.settings.mmproj):
        raise GgtoolError("--image: for images, start the chat with --vision or --mmproj FILE")
    parts = [(path, image_part(path)) for path in images or ()]
    messages, system = _user_lines() if prompt is None else [_only_message(prompt)], argument_text("--system", system)
    conversation = Conversation(source.open(), system)
    for path, part in parts:
        conversation.attach(path, part)
    if prompt is None and not as_json and sys.stdin.isatty() and sys.stdout.isatty():
        from rich.console import Console

        from ggtool.chat.line_editor import typed_messages
        from ggtool.chat.terminal import COMMANDS, run_in_terminal

        return run_in_terminal(conversation, Console(), typed_messages(COMMANDS, keeps_history))
    for message in messages:
        (_print_reply_as_json if as_json else _print_reply)(conversation, message)
