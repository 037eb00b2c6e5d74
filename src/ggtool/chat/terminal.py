"""`ggtool chat` on a terminal: the answer as it comes, the thought folded away, and live figures below."""

import re
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from ggtool.chat.conversation import Conversation
from ggtool.engine.status import SlotStatus
from ggtool.errors import RequestError

_HELP = "Type a message. /thought shows the last reasoning, /clear starts again. Ctrl-C stops a reply, Ctrl-D leaves."
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not drive the terminal
_REDRAW_SECONDS = 0.1


def _plain(text: str, style: str = "") -> Text:
    return Text(_CONTROLS.sub("", text), style)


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
    """An exception in the middle of a round would leave the slot half written, so only a second Ctrl-C raises one."""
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
    console.print(_fold(thought) if thought else _plain(line), _figures(conversation.status), sep="\n", end="\n\n")


def run_in_terminal(conversation: Conversation, console: Console) -> None:
    with suppress(ImportError):  # line editing and history for `input`, except on Windows
        import readline  # noqa: F401
    console.print(_plain(_HELP, "dim"))
    while True:
        try:
            message = input("> ").encode(errors="replace").decode().strip()
        except EOFError:
            return console.print()
        if message == "/clear":
            conversation.messages = []
        elif message == "/thought":
            thought = conversation.messages[-1]["reasoning_content"] if conversation.messages else ""
            console.print(_plain(thought or "There was none.", "dim"))
        elif message:
            try:
                _show_reply(console, conversation, message)
            except RequestError as error:
                console.print(_plain(f"{error}; /clear starts again", "red"))
