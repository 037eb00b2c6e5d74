"""The end of a pass: logits for the rows that need them, and a token chosen from each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggtool.backends import ops
from ggtool.backends.base import Program
from ggtool.backends.ops import Buffer
from ggtool.models.batch import Batch, Span
from ggtool.models.recorder import Recorder
from ggtool.models.weights import Linear
from ggtool.rounding import ceil_div

MAX_TOP = 1024  # log-probabilities for one row
MAX_PROPOSED = 64  # tokens in the distribution that a draft was drawn from

Mask = NDArray[np.uint32]
Proposal = Sequence[tuple[int, float]]


class Adjustment(NamedTuple):
    """See `ops.ADJUSTMENT`."""

    token: int
    bias: float = 0
    repeat: float = 1
    penalty: float = 0


@dataclass(slots=True)
class Rule:
    """How to choose from one row, as `ops.Choose` describes. The default is greedy."""

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    seed: int = 0
    position: int = 0
    n_top: int = 0
    adjustments: Sequence[Adjustment] = ()
    mask: Mask | None = None
    proposal: Proposal = ()


@dataclass(slots=True)
class Choice:
    token: int | None  # None if the row had nothing finite to choose from
    logprob: float
    top: list[tuple[int, float]]  # ids and log-probabilities, best first


class Chooser:
    """A trunk shares its chooser with its drafters.

    The choices of a pass come first in their buffer. Those of queued passes follow, and are read with the next run's.
    """

    def __init__(self, r: Recorder) -> None:
        self._backend = backend = r.backend
        self._n_vocab = n_vocab = r.arch.n_vocab
        n_rows = r.capacity.max_outputs
        self._max_top = min(MAX_TOP, n_vocab)
        self.max_slot_adjustments = max(n_vocab, 1 << 16)  # for all the rows of one slot
        self._max_rows, self._n_queued = n_rows, 0
        self._read_back: list[tuple[int, float, float]] = []
        self._first_choice = backend.buffer((1,), np.int32)
        self.choices = backend.buffer((2 * n_rows,), ops.CHOICE)
        self.hidden = backend.buffer((n_rows, r.arch.width))
        self.logits = backend.buffer((n_rows, n_vocab))
        self.op = ops.Choose(
            r.batch.n_outputs,
            self.logits,
            settings=backend.buffer((n_rows,), ops.CHOICE_SETTINGS),
            adjustments=backend.buffer((r.capacity.n_slots * self.max_slot_adjustments,), ops.ADJUSTMENT),
            choices=self.choices,
            top=backend.buffer((n_rows, self._max_top), ops.CANDIDATE),
            masks=backend.buffer((n_rows, ceil_div(n_vocab, 32)), np.uint32),
            proposed=backend.buffer((n_rows, MAX_PROPOSED), ops.PROPOSED),
            first_choice=self._first_choice,
        )

    def record(self, r: Recorder, hidden: Buffer, output: Linear) -> Buffer:
        """Returns the buffer that gets the output rows of `hidden`."""
        n_outputs, shape = r.batch.n_outputs, (self.hidden.shape[0], hidden.shape[1])
        chosen = self.hidden if shape == self.hidden.shape else self._backend.buffer(shape)
        r.ops.append(ops.CopyRows(n_outputs, hidden, r.batch.output_rows, chosen, None))
        (product,) = r.prepare(chosen, None, [output], n_outputs)
        r.ops += [ops.MatMul(n_outputs, (product,), (self.logits,)), replace(self.op, n_rows=n_outputs)]
        return chosen

    def _start(self, program: Program, batch: Batch, spans: Sequence[Span], rules: Sequence[Rule], first: int) -> None:
        if len(rules) != sum(span.n_outputs for span in spans):
            raise ValueError("each output row needs one rule")
        queued = range(-self._max_rows - self._n_queued, -self._max_rows)
        batch.load(spans, queued)
        self._backend.write(self._first_choice, [first])
        self._load(rules, queued)
        program()

    def run(self, program: Program, batch: Batch, spans: Sequence[Span], rules: Sequence[Rule]) -> list[Choice]:
        """Run a program that was recorded over `batch` and this chooser."""
        self._start(program, batch, spans, rules, 0)
        return self._read(rules) if rules else []

    def queue(self, program: Program, batch: Batch, spans: Sequence[Span], rules: Sequence[Rule]) -> range:
        """Start a program, and wait for nothing. Returns a stand-in for each token that it will choose.

        Passes may take those as tokens, up to the next that is `run` with a rule. After that, `resolve` knows them.
        """
        first = self._max_rows + self._n_queued
        if self._n_queued + len(rules) > self._max_rows:
            raise ValueError("more choices are queued than one pass could verify")
        self._start(program, batch, spans, rules, first)
        self._n_queued += len(rules)
        return range(~first, ~first - len(rules), -1)

    def resolve(self, stand_in: int) -> int | None:
        token = self._read_back[~stand_in][0]
        return token if token >= 0 else None

    def _load(self, rules: Sequence[Rule], queued: range) -> None:
        settings, adjustments, masks, has_proposals = [], list[Adjustment](), [], False
        for rule in rules:
            if rule.mask is not None:
                masks.append(rule.mask)
            settings.append((
                rule.seed, rule.temperature, rule.top_p, rule.min_p,
                min(rule.top_k, self._n_vocab), rule.position, min(rule.n_top, self._max_top),
                len(adjustments), len(rule.adjustments), 0 if rule.mask is None else len(masks), len(rule.proposal),
            ))  # fmt: skip
            adjustments += rule.adjustments
            has_proposals |= bool(rule.proposal)
        self._backend.write(self.op.settings, settings)
        if adjustments:
            if not all(0 <= change.token < self._n_vocab or change.token in queued for change in adjustments):
                raise ValueError("an adjustment names a token outside the vocabulary")
            self._backend.write(self.op.adjustments, adjustments)
        if masks:
            self._backend.write(self.op.masks, np.stack(masks))
        if has_proposals:
            self._load_proposals(rules)

    def _load_proposals(self, rules: Sequence[Rule]) -> None:
        proposed = np.zeros((len(rules), MAX_PROPOSED), ops.PROPOSED)
        for row, rule in zip(proposed, rules, strict=True):
            row[: len(rule.proposal)] = list(rule.proposal)
        if not 0 <= proposed["token"].min() <= proposed["token"].max() < self._n_vocab:
            raise ValueError("a proposal names a token outside the vocabulary")
        self._backend.write(self.op.proposed, proposed)

    def _read(self, rules: Sequence[Rule]) -> list[Choice]:
        n_read, self._n_queued = self._max_rows + self._n_queued if self._n_queued else len(rules), 0
        self._read_back = self._backend.read(self.choices, n_read).tolist()
        choices = [
            Choice(token if token >= 0 else None, logit - total, [])
            for token, logit, total in self._read_back[: len(rules)]
        ]
        if any(rule.n_top for rule in rules):
            tops = self._backend.read(self.op.top, len(rules))
            for choice, rule, top, (_, _, total) in zip(choices, rules, tops, self._read_back, strict=False):
                choice.top = [(token, logit - total) for token, logit in top[: rule.n_top].tolist()]
        return choices
