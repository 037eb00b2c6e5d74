"""`/save` and `/load`: a conversation as a file, in the format of the chat page's export."""

import json
from pathlib import Path
from typing import Any

from ggtool.chat.conversation import Conversation
from ggtool.chat.model import Json
from ggtool.errors import GgtoolError, shortened
from ggtool.formats.output import whole_or_nothing
from ggtool.formats.typed_text import read_typed_file
from ggtool.prompting.saved_conversation import FORMAT, VERSION, check_version

_MAX_CHARACTERS = 1 << 30  # the most that a request may have
_TITLE_LENGTH = 60


def text_of(message: Json) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(each["text"] for each in content if "text" in each)


def _checked_part(part: Any, may_be_image: bool) -> Json:
    match part:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": {"url": str(url)}} if may_be_image and url.startswith("data:"):
            return {"type": "image_url", "image_url": {"url": url}}
    raise ValueError("a part must be text, or in a user's message an image_url with a data: URL")


def _checked_message(message: Any, is_first: bool) -> Json:
    role = message.get("role") if isinstance(message, dict) else None
    if role not in ("user", "assistant") and not (is_first and role == "system"):
        raise ValueError("its role must be user or assistant, or for the first message system")
    if isinstance(content := message.get("content"), list):
        content = [_checked_part(part, role == "user") for part in content]
    elif content is None and role == "assistant":
        content = ""
    elif not isinstance(content, str):
        raise ValueError("its content must be text, or a list of parts")
    if not isinstance(message.get("reasoning_content") or "", str):
        raise ValueError("its reasoning_content must be text")
    return {**message, "content": content}


def _read(path: Path) -> tuple[str, list[Json]]:
    """Return a file's title and messages."""
    try:
        document = json.loads(read_typed_file(path, max_characters=_MAX_CHARACTERS))
    except (ValueError, RecursionError) as error:
        raise GgtoolError(f"{path}: not a saved conversation: broken JSON: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise GgtoolError(f'{path}: not a saved conversation: its "format" is not "{FORMAT}"')
    try:
        check_version(document)
    except ValueError as error:
        raise GgtoolError(f"{path}: {error}") from None
    if not isinstance(listed := document.get("messages"), list):
        raise GgtoolError(f'{path}: it has no list of "messages"')
    messages: list[Json] = []
    for number, message in enumerate(listed, 1):
        try:
            messages.append(_checked_message(message, number == 1))
        except ValueError as error:
            raise GgtoolError(f"{path}: message {number}: {error}") from None
    return title if isinstance(title := document.get("title"), str) else "", messages


def _stamp(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


class SavedFiles:
    """Saves and loads one conversation. It replaces only a file that holds an earlier state of that conversation."""

    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self.forget()

    def forget(self) -> None:
        """Note that another conversation begins."""
        self.latest: Path | None = None
        self._title, self._stamps = "", dict[Path, tuple[int, int, int]]()

    def _note(self, path: Path) -> None:
        self.latest, self._stamps[path.resolve()] = path, _stamp(path)

    def save(self, path: Path) -> None:
        conversation = self._conversation
        if not (messages := conversation.with_system(conversation.messages)):
            raise GgtoolError("there is nothing to save yet")
        if path.exists() and self._stamps.get(path.resolve()) != _stamp(path):
            problem = "it has changed since this chat used it" if path.resolve() in self._stamps else "it exists"
            raise GgtoolError(f"{path}: {problem}, so it is left alone; choose another name")
        opening = " ".join(text_of(conversation.messages[0]).split()) if conversation.messages else ""
        title, model = self._title or shortened(opening, _TITLE_LENGTH), conversation.model.description.name
        document = {"format": FORMAT, "version": VERSION, "title": title, "model": model, "messages": messages}
        # Half of a surrogate pair, which a loaded file may have had, is written as JSON's own escape.
        data = json.dumps(document, ensure_ascii=False, indent=2).encode(errors="backslashreplace") + b"\n"
        with whole_or_nothing(path, len(data), (), is_private=True) as file:
            file.write(data)
        self._note(path)

    def load(self, path: Path) -> None:
        """Replace the conversation and its system prompt. A file that is refused changes nothing."""
        title, messages = _read(path)
        self._conversation.system = text_of(messages.pop(0)) if messages and messages[0]["role"] == "system" else ""
        self._conversation.start_from(messages)
        self.forget()
        self._title = title
        self._note(path)
