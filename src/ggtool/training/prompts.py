"""The training prompts: the user's conversations or the built-in ones, and those that are kept for judging."""

import hashlib
import json
import logging
import random
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from itertools import accumulate, count, takewhile
from typing import Any, TypeVar

from ggtool.errors import GgtoolError, RequestError, shortened
from ggtool.progress import log_once
from ggtool.text.chat_template import ChatTemplate
from ggtool.text.history import Message, with_tools_as_text
from ggtool.text.tokenizer import Tokenizer
from ggtool.text.tools import Tool
from ggtool.training.collecting import Opening

log = logging.getLogger(__name__)

# It ends where the trunk is to answer. Its tools, if any, are in an entry near its start, whose role is `tools`.
Chat = Sequence[Message]
Question = tuple[int, Message]  # a chat's length, and its last message
T = TypeVar("T")
_MAX_UNSEEN = 24
_MAX_CHARACTERS_A_TOKEN = 16  # so that a huge message is cut before it is tokenized
_TEXT_KEYS = ("content", "reasoning_content", "tool_calls")
_OWN_QUESTION_EVERY = 6  # of the built-in prompts
_CUT = "prompts of over %d tokens lose their middle; --prompt-tokens raises that limit"


@dataclass(frozen=True)
class Prompts:
    training: list[Chat]
    unseen: list[Chat]
    is_built_in: bool = False
    digest: str = ""  # of the user's conversations, whole
    as_released: list[Question] | None = None  # the `questions` that ggtool 0.1.0 read from the same files

    @property
    def questions(self) -> list[Question]:
        return [(len(chat), chat[-1]) for chat in self.training]


def asking(text: str) -> list[Message]:
    return [{"role": "user", "content": text}]


def built_in_prompts() -> Prompts:
    groups = tomllib.loads((resources.files("ggtool.training") / "built_in.toml").read_text(encoding="utf-8"))
    unseen = groups.pop("unseen")
    texts = [form.format(each) for group in groups.values() for form in group["forms"] for each in group["subjects"]]
    return Prompts(list(map(asking, texts)), list(map(asking, unseen)), is_built_in=True)


def split_for_judging(conversations: list[T]) -> tuple[list[T], list[T]]:
    """Return the conversations to train on, and the tenth to judge by."""
    shuffled = random.Random(0).sample(conversations, len(conversations))
    n_unseen = min(_MAX_UNSEEN, max(1, len(shuffled) // 10), len(shuffled) - 1)
    return shuffled[n_unseen:], shuffled[:n_unseen]


def set_some_aside(conversations: list[list[Chat]]) -> Prompts:
    """Split off some for judging. The turns of a conversation stay together, since each holds those before it."""
    kept, set_aside = split_for_judging(conversations)
    if not set_aside:
        log.warning("one prompt leaves none to judge by, so built-in ones are used for that")
    digest = hashlib.sha256()
    for turns in conversations:
        digest.update(json.dumps(list(turns[-1])).encode())
    unseen = [turns[-1] for turns in set_aside] or built_in_prompts().unseen
    return Prompts([chat for turns in kept for chat in turns], unseen, digest=digest.hexdigest())


def _count_within(messages: Iterable[Message], n_characters: int) -> int:
    """Count the messages that it takes to have so many characters."""
    sizes = (sum(len(str(message.get(key, ""))) for key in _TEXT_KEYS) for message in messages)
    return sum(1 for _ in takewhile(n_characters.__gt__, accumulate(sizes, initial=0)))


def _with_ends_only(value: Any, n_characters: int) -> Any:
    """Keep so many characters at each end of every text in a value."""
    if isinstance(value, dict):
        return {key: _with_ends_only(item, n_characters) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_ends_only(item, n_characters) for item in value]
    return value[:n_characters] + value[n_characters:][-n_characters:] if isinstance(value, str) else value


@dataclass(frozen=True)
class Prompter:
    """Turns a conversation into tokens, as the server would. A model with no template continues the bare text."""

    tokenizer: Tokenizer
    template: ChatTemplate
    max_tokens: int  # a longer prompt loses its middle

    def tokens(self, chat: Chat, thinks: bool = False) -> list[int]:
        n_first, n_kept = self.max_tokens // 4, _MAX_CHARACTERS_A_TOKEN * self.max_tokens
        n_head, n_tail = (_count_within(messages, n_kept) for messages in (chat, reversed(chat)))
        kept = sorted({*range(min(n_head, len(chat))), *range(max(0, len(chat) - n_tail), len(chat))})
        entries = [_with_ends_only(chat[index], n_kept) for index in kept]
        tools = [Tool("tools", **function) for entry in entries for function in entry.get("tools", ())]
        messages = [entry for entry in entries if entry["role"] != "tools"]
        if self.template.source:
            tokens = self.template.prompt(messages, {"enable_thinking": thinks}, tools).tokens
        else:
            text = "\n\n".join(message["content"] for message in with_tools_as_text(messages, tools))
            tokens = self.tokenizer.encode(text, add_bos=True, parse_special=False)
        if len(tokens) > self.max_tokens:
            log_once(log.warning, _CUT, self.max_tokens)
        return tokens[:n_first] + tokens[n_first:][n_first - self.max_tokens :]

    def _start_of_a_question(self) -> list[int]:
        pairs = zip(self.tokens(asking("a")), self.tokens(asking("b")), strict=False)
        return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]

    def openings(self, prompts: Prompts, n_done: int) -> Iterator[Opening]:
        """Yield prompts without end, in a fixed order, from number `n_done`. Every other one asks for thinking."""
        chats = random.Random(0).sample(prompts.training, len(prompts.training))
        unasked = self._start_of_a_question() if prompts.is_built_in else []
        refused = set[int]()
        for index in count(n_done):
            lap, at = divmod(index, len(chats))
            if unasked and index % _OWN_QUESTION_EVERY == _OWN_QUESTION_EVERY - 1:
                yield Opening(unasked, n_turns=2)
            elif at not in refused:
                try:
                    yield Opening(self.tokens(chats[at], thinks=(lap + at) % 2 == 1))
                except RequestError as error:  # one odd conversation must not end a long job
                    refused.add(at)
                    if len(refused) == len(chats):
                        raise GgtoolError(f"no prompt can be used: {error.problem}") from None
                    log.warning("the prompt %r is left out: %s", shortened(chats[at][-1]["content"], 40), error.problem)
