"""A chat reply as parts that open, grow and close. Its stream and its whole form are both made from these."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ggtool.engine.request import Done, Token
from ggtool.text.reply_parser import ReplyParser
from ggtool.text.tools import RAW_INPUT, read_arguments


def was_cut(done: Done) -> bool:
    return done.reason in ("limit", "context")


@dataclass
class Part:
    kind: Literal["thought", "text", "call"]
    index: int
    name: str = ""  # of the tool
    is_custom: bool = False
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    pieces: list[str] = field(default_factory=list)
    is_complete: bool = False

    @property
    def text(self) -> str:
        """The text so far, which for a call is its arguments as JSON."""
        return "".join(self.pieces)

    @property
    def raw_input(self) -> str:
        return str(read_arguments(self.text).get(RAW_INPUT, ""))


class Change(NamedTuple):
    action: Literal["open", "grow", "close"]
    part: Part
    text: str = ""


class Transcript:
    def __init__(self, parser: ReplyParser) -> None:
        self.parser = parser
        self.parts: list[Part] = []
        self.calls: list[Part] = []
        self._open: Part | None = None

    def text_of(self, kind: str) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    @property
    def has_whole_calls(self) -> bool:
        return bool(self.calls) and self.calls[-1].is_complete

    def take(self, event: Token | Done) -> Iterator[Change]:
        pieces = self.parser.finish(event.reason == "eos") if isinstance(event, Done) else self.parser.push(event.text)
        for kind, text in pieces:
            if kind == "end":
                yield from self._close(is_complete=True)
                continue
            if kind != "arguments" and (kind == "call" or self._open is None or self._open.kind != kind):
                yield from self._close(is_complete=True)
                name = text if kind == "call" else ""
                self._open = Part(kind, len(self.parts), name, self.parser.toolbox.is_custom(name))
                self.parts.append(self._open)
                self.calls += [self._open] * (kind == "call")
                yield Change("open", self._open)
            if kind != "call" and self._open:
                self._open.pieces.append(text)
                yield Change("grow", self._open, text)
        if isinstance(event, Done) and self._open:
            yield from self._close(is_complete=self._open.kind != "call" and not was_cut(event))

    def _close(self, is_complete: bool) -> Iterator[Change]:
        if part := self._open:
            part.is_complete, self._open = is_complete, None
            yield Change("close", part)
