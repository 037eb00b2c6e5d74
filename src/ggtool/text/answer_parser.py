"""Splits the answer that follows a thought into text and tool calls, as it streams."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from ggtool.text.call_arguments import JsonArguments, XmlArguments, is_json
from ggtool.text.stream import partial_match
from ggtool.text.tools import BARE_JSON, XML, CallSyntax, Tool, Toolbox

_FUNCTION_CLOSE, _CALL_CLOSE = XML.footer.split("\n")


class Piece(NamedTuple):
    """A piece of a reply. A `call` has the tool's name. Its JSON follows as `arguments`, and `end` unless it is cut."""

    kind: Literal["thought", "text", "call", "arguments", "end"]
    text: str = ""


class _UntaggedCall:
    """Text that opens a function without `<tool_call>`. No grammar holds it, so it is kept until it proves whole."""

    def __init__(self, tool: Tool, opening: str) -> None:
        self.name, self.opening, self.text, self.json = tool.name, opening, "", ""
        self.arguments = XmlArguments(tool, _FUNCTION_CLOSE)

    def push(self, text: str, ends_turn: bool) -> None:
        self.text += text
        self.json += self.arguments.push(text, ends_turn)


class AnswerParser:
    """Parses one answer. White space next to a call is dropped."""

    def __init__(self, toolbox: Toolbox, syntax: CallSyntax) -> None:
        self._syntax, self._is_parallel = syntax, toolbox.is_parallel
        self._by_header = {syntax.header(tool.name): tool for tool in toolbox.callable}
        # A strict tool's arguments must come from under a grammar.
        self._by_untagged_header = {
            header.removeprefix(XML.trigger): tool
            for header, tool in self._by_header.items()
            if syntax is XML and not tool.is_strict
        }
        self._arguments: XmlArguments | JsonArguments | None = None
        self._untagged: _UntaggedCall | None = None
        self._held = ""
        self._last: Literal["nothing", "text", "call", "untagged call"] = "nothing"  # of what has been released
        self._has_called = False

    def find_call(self, text: str, start: int = 0) -> int:
        """Return where the first tagged call starts, or may be starting, or else the text's length."""
        trigger, position = self._syntax.trigger, start
        while (position := text.find(trigger, position)) >= 0:
            if any(text.startswith(header[: len(text) - position], position) for header in self._by_header):
                return position
            position += 1
        return len(text) - partial_match(text[start:], trigger)

    def _find_untagged_call(self, text: str, stop: int) -> int:
        """Return where a line before `stop` opens a function, or may be doing so, or else `stop`."""
        position = -1
        while (position := text.find("<", position + 1, stop)) >= 0:
            starts_line = text[position - 1] == "\n" if position else self._last != "text"
            headers = self._by_untagged_header if starts_line else ()
            if any(text.startswith(header[: len(text) - position], position) for header in headers):
                return position
        return stop

    def push(self, text: str, is_last: bool, ends_turn: bool = False) -> Iterator[Piece]:
        """Yield what `text` releases. The last text either ends the turn, or was cut by a limit or a stop string."""
        while self._by_header:
            if self._arguments:
                if arguments := self._arguments.push(text, ends_turn):
                    yield Piece("arguments", arguments)
                if self._arguments.rest is None:
                    return
                text, self._arguments, self._last, self._has_called = self._arguments.rest, None, "call", True
                yield Piece("end")
            elif call := self._untagged:
                call.push(text, ends_turn)
                if (rest := call.arguments.rest) is not None and is_json(call.json):
                    text, self._last, self._has_called = rest, "untagged call", True
                    yield from (Piece("call", call.name), Piece("arguments", call.json), Piece("end"))
                elif rest is not None or call.arguments.is_stuck or is_last:
                    text, self._last = "\n" + call.text, "text"
                    yield Piece("text", call.opening.removesuffix("\n"))
                else:
                    return
                self._untagged = None
            if self._has_called and not self._is_parallel:
                return
            text, self._held = self._held + text, ""
            if self._last == "untagged call":  # it may have the closing tag all the same
                if _CALL_CLOSE.startswith(text := text.lstrip()):
                    self._held = text
                    return
                text, self._last = text.removeprefix(_CALL_CLOSE), "call"
            if self._last == "call":
                text = text.lstrip()
            start = self._find_untagged_call(text, self.find_call(text))
            if self._syntax is BARE_JSON and text[:start].strip():
                self._by_header = {}
                break
            headers = (*self._by_header, *self._by_untagged_header) if start < len(text) else ()
            header = next((header for header in headers if text.startswith(header, start)), None)
            if not header and is_last and not text.startswith(self._syntax.trigger, start):
                break
            if before := text[:start].rstrip():
                self._last = "text"
                yield Piece("text", before)
            if not header:
                self._held = text[len(before) :]
                return
            opening, text = text[len(before) : start + len(header)], text[start + len(header) :]
            if tool := self._by_header.get(header):
                self._arguments = XmlArguments(tool) if self._syntax is XML else JsonArguments(self._syntax.footer)
                yield Piece("call", tool.name)
            else:
                self._untagged = _UntaggedCall(self._by_untagged_header[header], opening)
        if text:
            yield Piece("text", text)
