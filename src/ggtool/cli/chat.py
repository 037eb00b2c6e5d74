"""`ggtool chat`."""

import json
import logging
import sys
from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING, Annotated

import typer

from ggtool.cli.options import Json, takes_settings
from ggtool.errors import GgtoolError
from ggtool.formats.typed_text import argument_text, read_typed_file, read_typed_lines
from ggtool.recipe.schema import Settings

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
    from ggtool.chat.terminal import without_controls

    was_thinking = False
    for kind, text in chain.from_iterable(conversation.say(message)):
        if was_thinking and kind != "thought":
            print("\n", file=sys.stderr, flush=True)
        was_thinking = kind == "thought"
        file = sys.stderr if was_thinking else sys.stdout
        print(without_controls(text) if file.isatty() else text, end="", file=file, flush=True)
    print(flush=True)
    if conversation.cut_short:
        log.info("%s", conversation.cut_short)


def _print_reply_as_json(conversation: "Conversation", message: str) -> None:
    for _ in conversation.say(message):
        pass
    done = conversation.done
    assert done is not None
    figures = {"stop_type": done.reason, "seed": done.seed, "timings": done.timings.report()}
    reply = conversation.messages[-1]
    fields = {"role": reply.role, "reasoning_content": reply.thought, "content": reply.parts[0]}
    print(json.dumps({**fields, **figures}), flush=True)


@takes_settings("Model", "Runtime", "Drafting", "Images", "Sampling", "Chat")
def chat(
    settings: Settings,
    prompt: Annotated[
        str | None,
        typer.Option("--prompt", "-p", metavar="TEXT", help="Answer this and exit. Piped input is added to it."),
    ] = None,
    system: Annotated[
        str, typer.Option("--system", "--system-prompt", "-sys", metavar="TEXT", help="A system prompt.")
    ] = "",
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

    Without -p, each piped line is a message.

    Examples:
        ggtool chat --recipe demo
        cat notes.txt | ggtool chat model.gguf -p "Summarize this"
    """
    from ggtool.chat.conversation import NO_ENCODER, Conversation, image_file
    from ggtool.resolve.loaded_model import load_model
    from ggtool.resolve.resolved import resolve

    # Before the model loads, so that bad input is refused at once.
    if images and not (settings.vision or settings.mmproj):
        raise GgtoolError(f"--image: {NO_ENCODER}")
    files = [(path, image_file(path)) for path in images or ()]
    messages, system = _user_lines() if prompt is None else [_only_message(prompt)], argument_text("--system", system)
    conversation = Conversation(load_model(resolve(settings)), system)
    for path, file in files:
        conversation.attach(path, file)
    if prompt is None and not as_json and sys.stdin.isatty() and sys.stdout.isatty():
        from rich.console import Console

        from ggtool.chat.line_editor import typed_messages
        from ggtool.chat.terminal import COMMANDS, run_in_terminal

        return run_in_terminal(conversation, Console(), typed_messages(COMMANDS, keeps_history))
    for message in messages:
        (_print_reply_as_json if as_json else _print_reply)(conversation, message)
