"""`ggtool chat` on a terminal: the answer as it comes, the thought folded away, and live figures below."""

import re
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from ggtool.chat.conversation import Conversation, image_file
from ggtool.engine.status import SlotStatus
from ggtool.errors import RequestError

COMMANDS = {
    "/clear": "Start again",
    "/image": "/image FILE adds an image to the next message",
    "/system": "Show the system prompt. /system TEXT sets it",
    "/thought": "Show the reasoning of the last reply",
    "/help": "Show this",
    "/exit": "Leave, as Ctrl-D does",
}
_KEYS = {
    "Enter": "Send. Pasted lines wait for it",
    "Alt-Enter": "Start a line, as Esc and then Enter does",
    "Up, Down": "Recall a message. Ctrl-R searches them",
    "Ctrl-C": "Stop the reply, or drop what was typed",
}
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not drive the terminal
_REDRAW_SECONDS = 0.1


def without_controls(text: str) -> str:
    return _CONTROLS.sub("", text)


def _plain(text: str, style: str = "") -> Text:
    return Text(without_controls(text), style)


def _figures(slot: SlotStatus | None) -> Text:
    if slot is None or (timings := slot.timings) is None:
        return Text()
    parts = [f"{timings.report()['predicted_per_second']:.1f} tok/s"]
    if timings.n_drafted:
        parts.append(f"{timings.n_accepted / timings.n_drafted:.0%} of drafts accepted")
    parts.append(f"KV {slot.n_fast_positions:,} fast + {slot.n_positions - slot.n_fast_positions:,} slow")
    return Text(" | ".join(parts), "dim")


def _fold(thought: str) -> Text:
    return Text(f"[reasoning, {len(thought.split()):,} words]", "dim")


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C into an event. An exception in mid-round would leave the slot half written."""
    interrupted = threading.Event()

    def defer(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, previous)

    previous = signal.signal(signal.SIGINT, defer)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)


def _show_reply(console: Console, conversation: Conversation, message: str) -> None:
    thought, line, drawn = "", "", 0.0  # what is not yet printed for good, and when it was last drawn
    with (
        _deferred_interrupt() as interrupted,
        closing(conversation.say(message)) as steps,
        Live(Text("reading...", "dim"), console=console, auto_refresh=False, transient=True) as live,
    ):
        for pieces in steps:
            for kind, text in pieces:
                if kind == "thought":
                    thought += text
                    continue
                *finished, line = (line + text).split("\n")
                for row in [_fold(thought)] * bool(thought) + list(map(_plain, finished)):
                    console.print(row)
                thought = ""
            if time.monotonic() - drawn > _REDRAW_SECONDS:
                live.update(
                    Group(_fold(thought) if thought else _plain(line), _figures(conversation.status)), refresh=True
                )
                drawn = time.monotonic()
            if interrupted.is_set():
                break
    cut = [_plain(f"[{conversation.cut_short}]", "dim")] if conversation.cut_short else []
    last = _fold(thought) if thought else _plain(line)
    console.print(last, *cut, _figures(conversation.status), sep="\n", end="\n\n")


def _obey(conversation: Conversation, command: str, argument: str) -> str:
    """Carry out a command, and return what to show."""
    match command:
        case "/clear":
            conversation.clear()
            return "Starting again."
        case "/image" if argument:
            path = argument.strip("'\"").replace("\\ ", " ")  # as a terminal writes a file that is dropped on it
            try:
                return f"It goes with the next message, as {conversation.attach(path, image_file(path)):,} tokens."
            except RequestError as error:
                return str(error)
        case "/image":
            return COMMANDS[command]
        case "/system":
            conversation.system = argument or conversation.system
            return f"System prompt: {conversation.system or 'none'}"
        case "/thought":
            return (conversation.messages[-1].thought if conversation.messages else "") or "There was none."
        case "/help":
            return "\n".join(f"{name:<11}{meaning}" for name, meaning in (COMMANDS | _KEYS).items())
    return f"There is no command {command}; /help lists them."


def run_in_terminal(conversation: Conversation, console: Console, messages: Iterable[str]) -> None:
    console.print(_plain("Type a message, or /help. Ctrl-C stops a reply, Ctrl-D leaves.", "dim"))
    for message in filter(str.strip, messages):
        word, *rest = message.strip().split(maxsplit=1)
        if word == "/exit" and not rest:
            return
        # "/tmp is full" is a message.
        if word in ("/system", "/image") or (re.fullmatch("/[a-z]+", word) and not rest):
            console.print(_plain(_obey(conversation, word, "".join(rest)), "dim"), end="\n\n")
            continue
        try:
            _show_reply(console, conversation, message.strip("\n").rstrip())
        except RequestError as error:
            console.print(_plain(f"{error}; /clear starts again", "red"))
