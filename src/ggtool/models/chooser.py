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


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Choice:
    token: int | None  # None if the row had nothing finite to choose from
    logprob: float
    top: list[tuple[int, float]]  # ids and log-probabilities, best first


class Chooser:
    """A trunk shares its chooser with its drafters."""

    def __init__(self, r: Recorder) -> None:
        self._backend = backend = r.backend
        self._n_vocab = n_vocab = r.arch.n_vocab
        n_rows = r.capacity.max_outputs
        self._max_top = min(MAX_TOP, n_vocab)
        self.max_slot_adjustments = max(n_vocab, 1 << 16)  # for all the rows of one slot
        self.hidden = backend.buffer((n_rows, r.arch.width))
        self.logits = backend.buffer((n_rows, n_vocab))
        self._op = ops.Choose(
            r.batch.n_outputs,
            self.logits,
            settings=backend.buffer((n_rows,), ops.CHOICE_SETTINGS),
            adjustments=backend.buffer((r.capacity.n_slots * self.max_slot_adjustments,), ops.ADJUSTMENT),
            choices=backend.buffer((n_rows,), ops.CHOICE),
            top=backend.buffer((n_rows, self._max_top), ops.CANDIDATE),
            masks=backend.buffer((n_rows, ceil_div(n_vocab, 32)), np.uint32),
            proposed=backend.buffer((n_rows, MAX_PROPOSED), ops.PROPOSED),
        )

    def record(self, r: Recorder, hidden: Buffer, output: Linear) -> Buffer:
        """Returns the buffer that gets the output rows of `hidden`."""
        n_outputs, shape = r.batch.n_outputs, (self.hidden.shape[0], hidden.shape[1])
        chosen = self.hidden if shape == self.hidden.shape else self._backend.buffer(shape)
        r.ops.append(ops.CopyRows(n_outputs, hidden, r.batch.output_rows, chosen, None))
        (product,) = r.prepare(chosen, None, [output], n_outputs)
        r.ops += [ops.MatMul(n_outputs, (product,), (self.logits,)), replace(self._op, n_rows=n_outputs)]
        return chosen

    def run(self, program: Program, batch: Batch, spans: Sequence[Span], rules: Sequence[Rule]) -> list[Choice]:
        """Run a program that was recorded over `batch` and this chooser."""
        if len(rules) != sum(span.n_outputs for span in spans):
            raise ValueError("each output row needs one rule")
        batch.load(spans)
        self._load(rules)
        program()
        return self._read(rules)

    def _load(self, rules: Sequence[Rule]) -> None:
        settings, adjustments, masks = [], list[Adjustment](), []
        for rule in rules:
            if rule.mask is not None:
                masks.append(rule.mask)
            sizes = (min(rule.top_k, self._n_vocab), rule.position, min(rule.n_top, self._max_top))
            lists = (
                len(adjustments),
                len(rule.adjustments),
                0 if rule.mask is None else len(masks),
                len(rule.proposal),
            )
            settings.append((rule.seed, rule.temperature, rule.top_p, rule.min_p, *sizes, *lists))
            adjustments += rule.adjustments
        if not all(0 <= change.token < self._n_vocab for change in adjustments):
            raise ValueError("an adjustment names a token outside the vocabulary")
        self._backend.write(self._op.settings, settings)
        self._backend.write(self._op.adjustments, adjustments)
        if masks:
            self._backend.write(self._op.masks, np.stack(masks))
        if any(rule.proposal for rule in rules):
            self._load_proposals(rules)

    def _load_proposals(self, rules: Sequence[Rule]) -> None:
        proposed = np.zeros((len(rules), MAX_PROPOSED), ops.PROPOSED)
        for row, rule in zip(proposed, rules, strict=True):
            row[: len(rule.proposal)] = list(rule.proposal)
        if not 0 <= proposed["token"].min() <= proposed["token"].max() < self._n_vocab:
            raise ValueError("a proposal names a token outside the vocabulary")
        self._backend.write(self._op.proposed, proposed)

    def _read(self, rules: Sequence[Rule]) -> list[Choice]:
        top = self._backend.read(self._op.top, len(rules) if any(rule.n_top for rule in rules) else 0)
        choices = []
        for row, (token, logit, total) in enumerate(self._backend.read(self._op.choices, len(rules)).tolist()):
            best = top[row, : rules[row].n_top].tolist() if rules[row].n_top else []
            choices.append(
                Choice(token if token >= 0 else None, logit - total, [(t, value - total) for t, value in best])
            )
        return choices
