"""Generated text as thought, answer and tool calls. How the text is cut into pieces changes nothing."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from pydantic_core import from_json

from ggtool.text.call_arguments import JsonArguments, XmlArguments
from ggtool.text.reasoning import ThoughtSplitter
from ggtool.text.stream import partial_match
from ggtool.text.tools import BARE_JSON, TAGGED_JSON, XML, CallSyntax, Toolbox


class Piece(NamedTuple):
    """A `call` has the tool's name. Its JSON follows as `arguments`, and then `end` unless it was cut."""

    kind: Literal["thought", "text", "call", "arguments", "end"]
    text: str = ""


class _AnswerParser:
    """White space next to a call is dropped."""

    def __init__(self, toolbox: Toolbox, syntax: CallSyntax) -> None:
        self._syntax = syntax
        self._by_header = {syntax.header(tool.name): tool for tool in toolbox.callable}
        self._arguments: XmlArguments | JsonArguments | None = None
        self._held = ""
        self._follows_call = False

    def find_call(self, text: str, start: int = 0) -> int:
        """Where the first call starts, or may be starting. Else the text's length."""
        trigger, position = self._syntax.trigger, start
        while (position := text.find(trigger, position)) >= 0:
            if any(text.startswith(header[: len(text) - position], position) for header in self._by_header):
                return position
            position += 1
        return len(text) - partial_match(text[start:], trigger)

    def push(self, text: str, is_last: bool) -> Iterator[Piece]:
        while self._by_header:
            if self._arguments:
                if arguments := self._arguments.push(text):
                    yield Piece("arguments", arguments)
                if self._arguments.rest is None:
                    return
                text, self._arguments, self._follows_call = self._arguments.rest, None, True
                yield Piece("end")
            text, self._held = self._held + text, ""
            if self._follows_call:
                text = text.lstrip()
            start = self.find_call(text)
            if self._syntax is BARE_JSON and text[:start].strip():
                self._by_header = {}
                break
            header = next((header for header in self._by_header if text.startswith(header, start)), None)
            if not header and is_last and not text.startswith(self._syntax.trigger, start):
                break
            if before := text[:start].rstrip():
                self._follows_call = False
                yield Piece("text", before)
            if not header:
                self._held = text[len(before) :]
                return
            tool, text = self._by_header[header], text[start + len(header) :]
            self._arguments = XmlArguments(tool) if self._syntax is XML else JsonArguments(self._syntax.footer)
            yield Piece("call", tool.name)
        if text:
            yield Piece("text", text)


class ReplyParser:
    """Calls at the very end of a thought are held back: if the turn ends there too, the model meant them."""

    def __init__(
        self,
        starts_in_thought: bool,
        toolbox: Toolbox | None = None,
        syntax: CallSyntax = TAGGED_JSON,
        is_continued: bool = False,
    ) -> None:
        self.toolbox = toolbox = toolbox or Toolbox()
        self.n_thought_tokens = 0
        self._syntax = syntax
        self._splitter = ThoughtSplitter(starts_in_thought, is_continued)
        self._answer = _AnswerParser(toolbox, syntax)
        self._held_thought = ""
        # No grammar holds in a thought, so a strict tool cannot be called from one.
        tools = toolbox.callable
        self._takes_thought_calls = syntax is not BARE_JSON and tools and not any(tool.is_strict for tool in tools)

    @property
    def is_thinking(self) -> bool:
        return self._splitter.is_thinking

    def push(self, text: str) -> list[Piece]:
        """Takes the text of one token."""
        was_thinking = self.is_thinking
        pieces = list(self._parse(text, is_last=False))
        self.n_thought_tokens += was_thinking or self.is_thinking
        return pieces

    def finish(self, is_end_of_turn: bool) -> list[Piece]:
        pieces = list(self._parse("", is_last=True))
        calls = self._calls_in(self._held_thought) if is_end_of_turn else []
        return pieces + (calls or [Piece("thought", self._held_thought)] * bool(self._held_thought))

    def ends_in_calls(self, thought: str) -> bool:
        """Whether a turn that ends inside this thought has calls."""
        thought = thought.strip()
        return bool(self._takes_thought_calls and self._calls_in(thought[self._start_of_last_calls(thought) :]))

    def _parse(self, text: str, is_last: bool) -> Iterator[Piece]:
        thought, answer = self._splitter.push(text, is_last)
        thought = self._held_thought + thought
        n_certain = self._start_of_last_calls(thought) if self._takes_thought_calls and not answer else len(thought)
        self._held_thought = thought[n_certain:]
        if n_certain:
            yield Piece("thought", thought[:n_certain])
        yield from self._answer.push(answer, is_last)

    def _start_of_last_calls(self, thought: str) -> int:
        footer = self._syntax.footer
        start = position = self._answer.find_call(thought)
        while (end := thought.find(footer, position)) >= 0:
            position = self._answer.find_call(thought, end + len(footer))
            if thought[end + len(footer) : position].strip():
                start = position
        return len(thought[:start].rstrip())

    def _calls_in(self, text: str) -> list[Piece]:
        """Nothing, unless the text is whole calls with valid arguments."""
        pieces = list(_AnswerParser(self.toolbox, self._syntax).push(text, is_last=True))
        kinds = [piece.kind for piece in pieces]
        if not kinds or kinds != ["call", "arguments", "end"] * (len(kinds) // 3):
            return []
        try:
            for piece in pieces[1::3]:
                from_json(piece.text, allow_inf_nan=False)
        except ValueError:
            return []
        return pieces if self.toolbox.is_parallel else pieces[:3]
