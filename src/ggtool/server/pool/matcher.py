"""Follows a reply's grammar in a worker process."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ggtool.engine.request import MaskPendingError, Request
from ggtool.errors import GgtoolError
from ggtool.models.chooser import Mask
from ggtool.processes.workers import Workers
from ggtool.prompting.prepared import PreparedRequest
from ggtool.resolve.text_model import TextModel
from ggtool.text.grammars.grammar import Grammar
from ggtool.text.grammars.matcher import Matcher, matcher_for
from ggtool.text.reasoning import CLOSE

_followed: list[Matcher] = []  # in a worker, which belongs to one reply at a time


def _advance(model: TextModel, new: Grammar | None, tokens: list[int], draft: list[int]) -> list[bytes]:
    """Return the masks as bytes, with equal neighbours as one object, which pickle then sends once.

    A process that has replaced the one that was given the grammar returns none.
    """
    if new:
        _followed[:] = [matcher_for(model.masks, new).for_reply()]
    found: list[bytes] = []
    for mask in _followed[0].advance(tokens, draft) if _followed else ():
        bits = mask.tobytes()
        found.append(found[-1] if found and found[-1] == bits else bits)
    return found


def _build_tables(model: TextModel) -> None:
    _ = model.masks.vocabulary


def start_early(model: TextModel, worker: Workers) -> None:
    """Build a model's tables for masks now, here and in a worker. A GPU would wait seconds for its first tool call."""
    worker.submit("grammar", _build_tables)
    model.masks.prepare(CLOSE.encode())


class WorkerMatcher:
    """Follows a grammar in a worker, so that the engine's thread never waits. Each accepted token is sent once."""

    def __init__(self, free: list[Workers], grammar: Grammar) -> None:
        """`free` has a worker for each slot that follows no grammar. This keeps one from its first mask on."""
        self._free, self._grammar = free, grammar
        self._worker: Workers | None = None
        self._n_sent: int | None = None  # None while the worker does not have the grammar
        self._draft: list[int] = []  # of the last question
        self._answer: Future[list[bytes]] | None = None

    def _collect(self, answer: Future[list[bytes]], n_tokens: int, draft: list[int]) -> list[bytes]:
        """Return what the last answer says about this question, which may be a later one or have a shorter draft."""
        is_in_place = self._n_sent == n_tokens
        try:
            found = answer.result()
        except GgtoolError:
            self._n_sent = None
            if is_in_place and draft == self._draft:
                raise
            return []
        if not found:
            self._n_sent = None
        return found[: len(draft) + 1] if is_in_place and self._draft[: len(draft)] == draft else []

    def masks(self, tokens: Sequence[int], draft: Sequence[int]) -> list[Mask]:
        if self._answer and not self._answer.done():
            raise MaskPendingError(self._answer)
        draft = list(draft)
        if self._answer and (found := self._collect(self._answer, len(tokens), draft)):
            arrays = {id(bits): np.frombuffer(bits, np.uint32) for bits in found}
            return [arrays[id(bits)] for bits in found]
        self._worker = self._worker or self._free.pop()
        new, unsent = self._grammar if self._n_sent is None else None, list(tokens[self._n_sent or 0 :])
        self._answer = self._worker.submit(self._grammar.field, _advance, new, unsent, draft)
        self._n_sent, self._draft = len(tokens), draft
        raise MaskPendingError(self._answer)

    def warm_up(self) -> None:
        with suppress(MaskPendingError):
            self.masks([], [])

    def release(self) -> None:
        if self._worker and self._answer:
            self._answer.cancel()
            self._free.append(self._worker)
            self._worker = None


def constrained(model: TextModel, prepared: PreparedRequest, free: list[Workers]) -> Request:
    """Return the engine's request. One of the `free` workers follows its grammar, if it has one."""
    if not prepared.answer.grammar:
        return prepared.constrained(model.masks)
    matcher = WorkerMatcher(free, prepared.answer.grammar)
    return replace(prepared.constrained(model.masks, matcher), release=matcher.release)
