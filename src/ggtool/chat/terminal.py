"""`ggtool chat` on a terminal: the answer as it comes, the thought folded away, and live figures below."""

import re
import signal
import threading
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from ggtool import system
from ggtool.chat.conversation import Conversation, image_part
from ggtool.chat.model import without_controls
from ggtool.chat.saved import SavedFiles, text_of
from ggtool.errors import GgtoolError, RequestError

COMMANDS = {
    "/retry": "Ask the last message again, in place of its reply",
    "/save": "/save FILE writes the conversation. Later, /save alone updates that file",
    "/load": "/load FILE goes on from a saved conversation, or one that the chat page exported",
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
_WITH_ARGUMENT = ("/system", "/image", "/save", "/load")
_REDRAW_SECONDS = 0.1


def _plain(text: str, style: str = "") -> Text:
    return Text(without_controls(text), style)


def _figures(conversation: Conversation) -> Text:
    if not (timings := conversation.reply.timings):
        return Text()
    parts = [f"{timings['predicted_per_second']:.1f} tok/s"]
    if "draft_n" in timings:
        parts.append(f"{timings['draft_n_accepted'] / timings['draft_n']:.0%} of drafts accepted")
    n_positions = timings["cache_n"] + timings["prompt_n"] + max(0, timings["predicted_n"] - 1)  # the last is unread
    n_fast = min(n_positions, conversation.model.description.n_fast_positions)
    parts.append(f"KV {n_fast:,} fast + {n_positions - n_fast:,} slow")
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


def _show_reply(console: Console, conversation: Conversation, steps: Generator[tuple[str, str], None, None]) -> None:
    """Show a reply as it comes. An error costs only the reply, so the conversation can still be retried or saved."""
    thought, line, drawn = "", "", 0.0  # what is not yet printed for good, and when it was last drawn
    notes = []
    try:
        with (
            _deferred_interrupt() as interrupted,
            closing(steps),
            Live(Text("reading...", "dim"), console=console, auto_refresh=False, transient=True) as live,
        ):
            for more_thought, text in steps:
                thought += more_thought
                if text:
                    *finished, line = (line + text).split("\n")
                    for row in [_fold(thought)] * bool(thought) + list(map(_plain, finished)):
                        console.print(row)
                    thought = ""
                if (more_thought or text) and time.monotonic() - drawn > _REDRAW_SECONDS:
                    live.update(
                        Group(_fold(thought) if thought else _plain(line), _figures(conversation)), refresh=True
                    )
                    drawn = time.monotonic()
                if interrupted.is_set():
                    break
    except GgtoolError as error:
        advice = "/clear starts again" if isinstance(error, RequestError) else "/retry asks again"
        notes.append(_plain(f"{error}; {advice}", "red"))
    notes += [_plain(f"[{conversation.cut_short}]", "dim")] if conversation.cut_short else []
    rows = [_fold(thought) if thought else _plain(line), *notes, _figures(conversation)]
    console.print(*filter(None, rows), sep="\n", end="\n\n")


def _loaded(conversation: Conversation) -> str:
    """Say what was loaded, and show where it left off."""
    messages = conversation.messages
    lines = [f"Loaded {len(messages):,} message{'s' * (len(messages) != 1)}."]
    parts = (part for message in messages if isinstance(message["content"], list) for part in message["content"])
    if not conversation.model.description.reads_images and any("image_url" in part for part in parts):
        lines.append("This model cannot see their images.")
    if messages and messages[-1]["role"] == "user":
        lines.append("The last has no reply; /retry asks for one.")
    return "\n\n".join([" ".join(lines), *map(text_of, messages[-1:])])


def _obey(conversation: Conversation, files: SavedFiles, command: str, argument: str) -> str:
    """Carry out a command, and return what to show."""
    name = argument.strip("'\"").replace("\\ ", " ")  # as a terminal writes a file that is dropped on it
    match command:
        case "/clear":
            conversation.start_from([])
            files.forget()
            return "Starting again."
        case "/image" if name:
            return f"It goes with the next message, as {conversation.attach(name, image_part(name)):,} tokens."
        case "/save" if path := (system.expand_home(name) if name else files.latest):
            files.save(path)
            return f"Saved in {path}."
        case "/load" if name:
            files.load(system.expand_home(name))
            return _loaded(conversation)
        case "/image" | "/save" | "/load":
            return COMMANDS[command]
        case "/retry":
            return "There is no message to ask again."
        case "/system":
            conversation.system = argument or conversation.system
            return f"System prompt: {conversation.system or 'none'}"
        case "/thought":
            return (conversation.messages and conversation.messages[-1].get("reasoning_content")) or "There was none."
        case "/help":
            return "\n".join(f"{key:<11}{meaning}" for key, meaning in (COMMANDS | _KEYS).items())
    return f"There is no command {command}; /help lists them."


def run_in_terminal(conversation: Conversation, console: Console, messages: Iterable[str]) -> None:
    console.print(_plain("Type a message, or /help. Ctrl-C stops a reply, Ctrl-D leaves.", "dim"))
    files = SavedFiles(conversation)
    for message in filter(str.strip, messages):
        word, *rest = message.strip().split(maxsplit=1)
        if not (word in _WITH_ARGUMENT or (re.fullmatch("/[a-z]+", word) and not rest)):  # "/tmp is full" is a message
            _show_reply(console, conversation, conversation.say(message.strip("\n").rstrip()))
        elif word == "/retry" and conversation.can_retry:
            _show_reply(console, conversation, conversation.retry())
        elif word == "/exit":
            return
        else:
            try:
                shown = _plain(_obey(conversation, files, word, "".join(rest)), "dim")
            except (GgtoolError, OSError, ValueError) as error:  # the last is from a file name with a NUL
                shown = _plain(str(error), "red")
            console.print(shown, end="\n\n")
