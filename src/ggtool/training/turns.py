"""Makes a prompt of each point in a conversation at which the model was asked to write."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest

from ggtool.text.history import Message
from ggtool.training.prompts import Chat, Prompts, Question, set_some_aside, split_for_judging


class _Start(Sequence[Message]):
    """The first messages of a conversation. A copy for each turn would take the square of its length."""

    def __init__(self, messages: list[Message], length: int) -> None:
        self._messages, self._indices = messages, range(length)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Message:  # type: ignore[override]  # nothing slices it
        return self._messages[self._indices[index]]


def is_question(message: Message) -> bool:
    return message["role"] == "user" and bool(message["content"])


def _turns(messages: list[Message]) -> dict[bytes, Chat]:
    """Return what the model saw after each of the user's messages, and each run of results, by a hash of all of it."""
    turns, digest = dict[bytes, Chat](), hashlib.sha256()
    for length, (message, following) in enumerate(zip_longest(messages, messages[1:]), 1):
        digest.update(json.dumps(message).encode())
        if is_question(message) or (message["role"] == "tool" and (not following or following["role"] == "assistant")):
            turns[digest.digest()] = _Start(messages, length)
    return turns


def _without_tools(messages: Iterable[Message]) -> list[Message]:
    """Return what was said, without tools, calls, results and thoughts."""
    return [{"role": m["role"], "content": m["content"]} for m in messages if m["content"] and m["role"] != "tool"]


def opening_of(messages: list[Message]) -> str:
    """Return what was said up to the first question. A log of requests repeats that as a conversation grows."""
    length = next((at for at, message in enumerate(messages, 1) if is_question(message)), len(messages))
    return hashlib.sha256(json.dumps(_without_tools(messages[:length])).encode()).hexdigest()


def turns_by_conversation(conversations: Iterable[list[Message]]) -> list[list[Chat]]:
    """Return each conversation's turns, none of them twice. Conversations with the same opening count as one."""
    by_opening: dict[str, dict[bytes, Chat]] = {}
    for messages in conversations:
        if turns := _turns(messages):
            by_opening.setdefault(opening_of(messages), {}).update(turns)
    return [list(turns.values()) for turns in by_opening.values()]


def _as_released(conversations: Iterable[list[Message]]) -> list[Question]:
    """Return the training questions that ggtool 0.1.0 found, by which the work that it began is known.

    It read no tools, and told conversations apart by their first question alone.
    """
    by_question: dict[str, dict[tuple[int, str], Question]] = {}
    for messages in map(_without_tools, conversations):
        if asked := {(at, each["content"]): (at, each) for at, each in enumerate(messages, 1) if is_question(each)}:
            by_question.setdefault(next(iter(asked))[1], {}).update(asked)
    return [question for asked in split_for_judging(list(by_question.values()))[0] for question in asked.values()]


def prompts_of(conversations: list[list[Message]]) -> Prompts:
    return replace(set_some_aside(turns_by_conversation(conversations)), as_released=_as_released(conversations))
