"""Errors whose message is written for the user."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any


class GgtoolError(Exception):
    """A refusal that names its cause in one line. The command prints it and exits 1."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle any subclass without calling its constructor, so that a worker process can send it."""
        return Exception.__new__, (type(self), *self.args), vars(self)


class RequestError(GgtoolError):
    """A generation request that cannot be served as asked. `field` is the part at fault."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field
        self.problem = problem


def nearest(word: str, valid: Iterable[str]) -> str:
    return get_close_matches(word, list(valid), n=1, cutoff=0)[0]


def shortened(text: str, n_characters: int) -> str:
    """Cut a text that a message quotes, and show that it was cut."""
    return text if len(text) <= n_characters else text[:n_characters] + "..."
