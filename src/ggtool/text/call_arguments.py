"""Turns a call's arguments into JSON text, which is released while the model is still writing them."""

import re

from pydantic_core import from_json

from ggtool.text.schemas import UNTYPED, parameters_of, type_name
from ggtool.text.stream import partial_match
from ggtool.text.tools import PARAMETER_CLOSE, PARAMETER_OPEN, XML, Tool, to_json

_VALUE_END = PARAMETER_CLOSE + "<"
_PARAMETER = re.compile(re.escape(PARAMETER_OPEN) + "(.*?)>\n")
# How a JSON value of each type can start. Until a text rules them all out, it is not known to be a string.
_STARTS = {
    "null": r"n(u(l(l\s*)?)?)?$",
    "boolean": r"(t(r(u(e\s*)?)?)?|f(a(l(s(e\s*)?)?)?)?)$",
    "integer": r"[-+.\deE\s]+$",
    "array": r"\[",
    "object": r"\{",
}
_STARTS["number"] = _STARTS["integer"]


def _possible_end(value: str) -> int:
    """Return where the tags begin that may yet end an open value: its own closing tag, or the call's."""
    if (bare := value.rstrip()).endswith(XML.footer):
        return len(bare) - len(XML.footer)
    return len(value) - max(partial_match(value, _VALUE_END), partial_match(value, XML.footer))


class XmlArguments:
    """Reads `<parameter>` tags, and types each value by the tool's schema. `rest` is set once the call has ended."""

    def __init__(self, tool: Tool, footer: str = XML.footer) -> None:
        self.rest: str | None = None
        self._footer = footer
        self._parameters = parameters_of(tool.parameters)[0]
        self._held = ""
        self._separator = "{"
        self._types: frozenset[str] | None = None  # of the value being read
        self._in_string = False

    @property
    def is_stuck(self) -> bool:
        """Whether a whole line between two values is not a parameter's tag."""
        return self.rest is None and self._types is None and "\n" in self._held

    def push(self, piece: str, ends_turn: bool = False) -> str:
        """Return the JSON text that `piece` releases. A turn may end with the call closed and its last value not."""
        released = self._read(piece)
        if ends_turn and self._types is not None and (bare := self._held.rstrip()).endswith(XML.footer):
            self._held = bare.removesuffix(XML.footer)
            released += self._read(PARAMETER_CLOSE + XML.footer)
        return released

    def _read(self, piece: str) -> str:
        self._held += piece
        released = ""
        while True:
            if self._types is not None:
                released += self._value(self._types)
                if self._types is not None:
                    return released
            if self._held.startswith(self._footer):
                self.rest = self._held.removeprefix(self._footer)
                return released + ("{}" if self._separator == "{" else "}")
            if not (tag := _PARAMETER.match(self._held)):
                return released
            released += f"{self._separator}{to_json(tag[1])}: "
            self._held, self._separator = self._held[tag.end() :], ", "
            self._types, self._in_string = self._parameters.get(tag[1], UNTYPED).types, False

    def _value(self, types: frozenset[str]) -> str:
        text, end, rest = self._held.partition(_VALUE_END)
        if not end:
            text = text[: _possible_end(text)]
        text = text.removesuffix("\n")  # the template's own, if the tag follows
        if end:
            self._held, self._types = "<" + rest, None
        if "string" in types and not self._in_string:
            if end:
                return text if _is_json_of(text, types - {"string"}) else to_json(text)
            if not text or any(re.match(start, text) for name, start in _STARTS.items() if name in types):
                return ""
        if not end:
            self._held = self._held[len(text) :]
        if "string" not in types:
            return text
        quote, self._in_string = "" if self._in_string else '"', True
        return quote + to_json(text)[1:-1] + '"' * bool(end)


def _is_json_of(text: str, types: frozenset[str]) -> bool:
    return text == text.strip() and is_json(text) and type_name(from_json(text)) in types


def is_json(text: str) -> bool:
    try:
        from_json(text, allow_inf_nan=False)
    except ValueError:
        return False
    return True


class JsonArguments:
    """Passes one JSON object through, and then expects the footer."""

    def __init__(self, footer: str) -> None:
        self.rest: str | None = None
        self._footer = footer
        self._after: str | None = None  # what has followed the object
        self._depth = 0
        self._in_string = self._is_escaped = False

    def push(self, piece: str, ends_turn: bool = False) -> str:
        n_inside = 0
        while self._after is None and n_inside < len(piece):
            self._read(piece[n_inside])
            n_inside += 1
        if self._after is not None:
            self._after += piece[n_inside:]
            if self._after.startswith(self._footer):
                self.rest = self._after.removeprefix(self._footer)
        return piece[:n_inside]

    def _read(self, character: str) -> None:
        if self._in_string:
            self._in_string = self._is_escaped or character != '"'
            self._is_escaped = not self._is_escaped and character == "\\"
        else:
            self._in_string = character == '"'
            self._depth += (character == "{") - (character == "}")
            if character == "}" and self._depth == 0:
                self._after = ""
