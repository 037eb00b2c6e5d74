"""Prompts that ask a model for the text between a prefix and a suffix. No text in them can spell a control token."""

from collections.abc import Sequence
from typing import NamedTuple

from ggtool.errors import RequestError
from ggtool.formats.vocabulary import InfillTokens
from ggtool.resolve.text_model import TextModel

NO_INFILL = "this model has no fill-in-the-middle tokens"
# These are llama-server's, so that a model reads the same prompt from both servers.
_PROJECT_NAME, _OWN_FILE_NAME, _UNMARKED_FILE = "myproject", "filename", "\n\n--- snippet ---\n\n"


class OtherFile(NamedTuple):
    name: str
    text: str


def _marks(model: TextModel) -> InfillTokens:
    if model.tokenizer.infill is None:
        raise RequestError("suffix", NO_INFILL)
    return model.tokenizer.infill


def _encode(model: TextModel, text: str, add_bos: bool = False) -> list[int]:
    return model.tokenizer.encode(text, add_bos, parse_special=False)


def _gap(marks: InfillTokens, before: list[int], after: list[int]) -> list[int]:
    return [marks.prefix, *before, marks.suffix, *after, marks.middle]


def infill_prompt(model: TextModel, prefix: str, suffix: str) -> list[int]:
    """Return the prompt for one text alone. Nothing is cut to make it fit."""
    marks = _marks(model)
    model.check_prompt_text(prefix + suffix)
    return _encode(model, "", add_bos=True) + _gap(marks, _encode(model, prefix), _encode(model, suffix))


def _project(model: TextModel, others: Sequence[OtherFile]) -> list[int]:
    """Return what comes before the file that is being edited: the project's name, and its other files."""
    marks = _marks(model)

    def titled(mark: int | None, name: str) -> list[int]:
        return [] if mark is None else [mark, *_encode(model, f"{name}\n")]

    tokens = titled(marks.repository, _PROJECT_NAME)
    for name, text in others:
        tokens += (titled(marks.file, name) or _encode(model, _UNMARKED_FILE)) + _encode(model, text)
    return tokens + titled(marks.file, _OWN_FILE_NAME)


def editor_prompt(
    model: TextModel, prefixes: Sequence[str], suffix: str, others: Sequence[OtherFile], max_tokens: int
) -> tuple[list[int], bool]:
    """Return the prompt for a file among others, and whether it was cut to leave room for the reply.

    An editor sends what it has, and expects an answer. So what is farthest from the cursor goes: first the start of the
    other files, and then the outer ends of the prefix and the suffix, which keeps at least a quarter of the room.
    """
    start, project = _encode(model, "", add_bos=True), _project(model, others)
    before, after = [token for text in prefixes for token in _encode(model, text)], _encode(model, suffix)
    n_reply = model.n_positions // 4 if max_tokens < 0 else min(max_tokens, model.n_positions // 4)
    n_room = max(0, model.n_positions - max(1, n_reply) - len(start) - len(_gap(_marks(model), [], [])))
    n_after = min(len(after), max(n_room // 4, n_room - len(before)))
    n_before = min(len(before), n_room - n_after)
    n_project = min(len(project), n_room - n_before - n_after)
    gap = _gap(_marks(model), before[len(before) - n_before :], after[:n_after])
    return start + project[len(project) - n_project :] + gap, len(project) + len(before) + len(after) > n_room
