"""A reply's grammar, followed by a worker."""

from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np

from ggtool.engine.request import MaskPendingError
from ggtool.models.chooser import Mask
from ggtool.resolve.text_model import TextModel
from ggtool.server.isolation.workers import Worker, Workers
from ggtool.text.grammars.grammar import Grammar
from ggtool.text.grammars.matcher import Matcher, matcher_for

_followed: list[Matcher] = []  # in a worker, which belongs to one reply at a time


def _mask_after(model: TextModel, new: Grammar | None, tokens: list[int]) -> bytes:
    """Nothing, if the process has been replaced since it was given the grammar."""
    if new:
        _followed[:] = [matcher_for(model.masks, new)]
        _followed[0].restart()
    return _followed[0].mask_after(tokens).tobytes() if _followed else b""


class WorkerMatcher:
    """For the engine's thread, which it never makes wait. It has a worker to itself from its first mask on."""

    def __init__(self, workers: Workers, model: TextModel, grammar: Grammar) -> None:
        self._workers, self._model, self._grammar = workers, model, grammar
        self._worker: Worker | None = None
        self._asked: list[int] | None = None
        self._answer: Future[bytes] | None = None

    def mask_after(self, tokens: Sequence[int]) -> Mask:
        if self._answer and not self._answer.done():
            raise MaskPendingError(self._answer)
        if self._answer and self._asked == tokens and (bits := self._answer.result()):
            return np.frombuffer(bits, np.uint32)
        is_known = self._answer and not self._answer.exception() and self._answer.result()
        self._worker, self._asked = self._worker or self._workers.take(self._model), list(tokens)
        new = None if is_known else self._grammar
        self._answer = self._worker.submit(self._grammar.field, _mask_after, new, self._asked)
        raise MaskPendingError(self._answer)

    def release(self) -> None:
        if self._worker:
            self._workers.give_back(self._worker)
            self._worker = None
