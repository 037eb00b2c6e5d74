"""Splits generated text into thought, answer and tool calls. How the text is cut into pieces changes nothing."""

from collections.abc import Iterator
from dataclasses import replace

from ggtool.text.answer_parser import AnswerParser, Piece
from ggtool.text.call_arguments import is_json
from ggtool.text.reasoning import ThoughtSplitter
from ggtool.text.tools import BARE_JSON, TAGGED_JSON, CallSyntax, Toolbox


class ReplyParser:
    """Parses one reply. Calls at the very end of a thought are held back: if the turn ends there, they were meant."""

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
        self._answer = AnswerParser(toolbox, syntax)
        self._held_thought = ""
        # No grammar holds in a thought, so a strict tool cannot be called from one.
        tools = toolbox.callable
        self._takes_thought_calls = syntax is not BARE_JSON and tools and not any(tool.is_strict for tool in tools)

    @property
    def is_thinking(self) -> bool:
        return self._splitter.is_thinking

    def push(self, text: str) -> list[Piece]:
        """Take the text of one token."""
        was_thinking = self.is_thinking
        pieces = list(self._parse(text, is_last=False))
        self.n_thought_tokens += was_thinking or self.is_thinking
        return pieces

    def finish(self, is_end_of_turn: bool) -> list[Piece]:
        pieces = list(self._parse("", is_last=True, ends_turn=is_end_of_turn))
        calls = self._calls_in(self._held_thought) if is_end_of_turn else []
        return pieces + (calls or [Piece("thought", self._held_thought)] * bool(self._held_thought))

    def ends_in_calls(self, thought: str) -> bool:
        """Whether a turn that ends inside this thought has calls."""
        thought = thought.strip()
        return bool(self._takes_thought_calls and self._calls_in(thought[self._start_of_last_calls(thought) :]))

    def _parse(self, text: str, is_last: bool, ends_turn: bool = False) -> Iterator[Piece]:
        thought, answer = self._splitter.push(text, is_last)
        thought = self._held_thought + thought
        n_certain = self._start_of_last_calls(thought) if self._takes_thought_calls and not answer else len(thought)
        self._held_thought = thought[n_certain:]
        if n_certain:
            yield Piece("thought", thought[:n_certain])
        yield from self._answer.push(answer, is_last, ends_turn)

    def _start_of_last_calls(self, thought: str) -> int:
        footer = self._syntax.footer
        start = position = self._answer.find_call(thought)
        while (end := thought.find(footer, position)) >= 0:
            position = self._answer.find_call(thought, end + len(footer))
            if thought[end + len(footer) : position].strip():
                start = position
        return len(thought[:start].rstrip())

    def _calls_in(self, text: str) -> list[Piece]:
        """Return the calls that the text consists of, or nothing unless all are whole and have valid arguments."""
        parser = AnswerParser(replace(self.toolbox, is_parallel=True), self._syntax)
        pieces = list(parser.push(text, is_last=True, ends_turn=True))
        kinds = [piece.kind for piece in pieces]
        if kinds != ["call", "arguments", "end"] * (len(kinds) // 3) or not all(is_json(p.text) for p in pieces[1::3]):
            return []
        return pieces if self.toolbox.is_parallel else pieces[:3]
