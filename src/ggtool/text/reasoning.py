"""Split a reply into its thought and its answer, as it streams."""

from typing import Literal

from ggtool.text.stream import partial_match

OPEN, CLOSE = "<think>", "</think>"
THOUGHT_END = f"\n{CLOSE}\n\n"


class ThoughtSplitter:
    """White space around the thought is dropped. How the text is cut into pieces changes nothing."""

    def __init__(self, starts_in_thought: bool, is_continued: bool = False) -> None:
        self._part: Literal["unknown", "thought", "answer"] = "thought" if starts_in_thought else "unknown"
        self._held = ""
        self._skips_space = starts_in_thought and not is_continued

    @property
    def is_thinking(self) -> bool:
        return self._part == "thought"

    def push(self, piece: str, is_last: bool = False) -> tuple[str, str]:
        """The thought and the answer that `piece` releases."""
        text, thought, self._held = self._held + piece, "", ""
        if self._part == "unknown":
            if text.lstrip().startswith(OPEN):
                text, self._part, self._skips_space = text.lstrip().removeprefix(OPEN), "thought", True
            elif OPEN.startswith(text.lstrip()) and not is_last:
                self._held = text
                return "", ""
            else:
                self._part = "answer"
        if self._part == "thought":
            thought, closed, text = self._skip_space(text).partition(CLOSE)
            if not closed:
                certain = thought[: len(thought) - (0 if is_last else partial_match(thought, CLOSE))].rstrip()
                self._held = thought[len(certain) :]
                return certain, ""
            self._part, self._skips_space = "answer", True
        return thought.rstrip(), self._skip_space(text)

    def _skip_space(self, text: str) -> str:
        if self._skips_space:
            text = text.lstrip()
            self._skips_space = not text
        return text
