"""The end of a pass: computes logits for the rows that need them, and chooses a token from each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggtool.backends import extents, ops
from ggtool.backends.base import Program
from ggtool.backends.extents import Bytes
from ggtool.backends.ops import Buffer
from ggtool.models.batch import Batch, Span
from ggtool.models.recorder import Recorder
from ggtool.models.weights import Linear
from ggtool.rounding import ceil_div

MAX_TOP = 1024  # log-probabilities for one row
MAX_PROPOSED = 64  # tokens in the distribution that a draft was drawn from

Mask = NDArray[np.uint32]
Proposal = Sequence[tuple[int, float]]


def allows(mask: Mask | None, token: int) -> bool:
    return mask is None or bool(mask.item(token // 32) >> token % 32 & 1)


class Adjustment(NamedTuple):
    """A change to one token's logit, as `ops.ADJUSTMENT` defines it."""

    token: int
    bias: float = 0
    repeat: float = 1
    penalty: float = 0


@dataclass(slots=True)
class Rule:
    """The sampling settings for one row, as `ops.Choose` describes them. The default is greedy."""

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    seed: int = 0
    position: int = 0
    n_top: int = 0
    adjustments: Sequence[Adjustment] | NDArray[Any] = ()  # the array is of `ops.ADJUSTMENT`
    mask: Mask | None = None
    proposal: Proposal = ()


@dataclass(slots=True)
class Choice:
    token: int | None  # None if the row had nothing finite to choose from
    logprob: float
    top: list[tuple[int, float]]  # ids and log-probabilities, best first


def check_rules(spans: Sequence[Span], rules: Sequence[Rule]) -> None:
    if len(rules) != sum(span.n_outputs for span in spans):
        raise ValueError("each output row needs one rule")


class Chooser:
    """Chooses tokens for a trunk and for its drafters.

    A drafter's program ends with the choice. The trunk's ends with the logits, so that it can start before its rules
    exist. The choices that the host waits for come first in their buffer, and those of queued passes follow.
    """

    def __init__(self, r: Recorder) -> None:
        self._backend = backend = r.backend
        self._n_vocab = n_vocab = r.arch.n_vocab
        n_rows = r.capacity.max_outputs
        self._max_top = min(MAX_TOP, n_vocab)
        self.max_slot_adjustments = max(n_vocab, 1 << 16)  # for all the rows of one slot
        self._max_rows, self._n_queued = n_rows, 0
        self._await_drafts: Callable[[], NDArray[Any]] | None = None
        self._drafts: list[int] = []  # the tokens in `choices`, as they were when the trunk's pass started
        self._program: Program | None = None
        self._loaded_adjustments = b""  # a request's biases are the same in each round, and are written once
        self._count, self._first_choice = (backend.buffer((1,), np.int32) for _ in range(2))
        self.choices = backend.buffer((2 * n_rows,), ops.CHOICE)
        self.hidden = backend.buffer((n_rows, r.arch.width))
        self.logits = backend.buffer((n_rows, n_vocab))
        self.op = ops.Choose(
            self._count,
            self.logits,
            settings=backend.buffer((n_rows,), ops.CHOICE_SETTINGS),
            adjustments=backend.buffer((r.capacity.n_slots * self.max_slot_adjustments,), ops.ADJUSTMENT),
            choices=self.choices,
            top=backend.buffer((n_rows, self._max_top), ops.CANDIDATE),
            masks=backend.buffer((n_rows, ceil_div(n_vocab, 32)), np.uint32),
            proposed=backend.buffer((n_rows, MAX_PROPOSED), ops.PROPOSED),
            first_choice=self._first_choice,
        )

    def record_logits(self, r: Recorder, hidden: Buffer, output: Linear) -> None:
        """Record the product of `output` with the rows of `hidden` that need logits."""
        n_outputs, shape = r.batch.n_outputs, (self.hidden.shape[0], hidden.shape[1])
        chosen = self.hidden if shape == self.hidden.shape else self._backend.buffer(shape)
        r.ops.append(ops.CopyRows(n_outputs, hidden, r.batch.output_rows, chosen, None))
        (product,) = r.prepare(chosen, None, [output], n_outputs)
        r.ops.append(ops.MatMul(n_outputs, (product,), (self.logits,)))

    def record(self, r: Recorder, hidden: Buffer, output: Linear) -> None:
        """Record the logits and then the choice, for a drafter."""
        self.record_logits(r, hidden, output)
        r.ops.append(replace(self.op, n_rows=r.batch.n_outputs))

    def compile(self) -> None:
        """Compile the program of `choose`."""
        self._program = self._program or self._backend.compile([self.op])

    @property
    def _stand_ins(self) -> range:
        return range(-self._max_rows - self._n_queued, -self._max_rows)

    def _start(self, program: Program, batch: Batch, spans: Sequence[Span], rules: Sequence[Rule], first: int) -> None:
        check_rules(spans, rules)
        batch.load(spans, self._stand_ins)
        self._load(rules, first)
        program()

    def run(self, program: Program, batch: Batch, spans: Sequence[Span], rules: Sequence[Rule]) -> list[Choice]:
        """Run a drafter's program, which was recorded over `batch` and this chooser."""
        self._start(program, batch, spans, rules, 0)
        return self._collect(rules, self._backend.read(self.choices, len(rules))) if rules else []

    def queue(self, program: Program, batch: Batch, spans: Sequence[Span], rules: Sequence[Rule]) -> range:
        """Start a drafter's program, and wait for nothing. Returns a stand-in for each token that it will choose.

        Passes may take those as tokens, up to the trunk's next. Once that has started, `resolve` knows them.
        """
        first = self._max_rows + self._n_queued
        if self._n_queued + len(rules) > self._max_rows:
            raise ValueError("more choices are queued than one pass could verify")
        self._start(program, batch, spans, rules, first)
        self._n_queued += len(rules)
        return range(~first, ~first - len(rules), -1)

    def start_trunk(self, program: Program, batch: Batch, spans: Sequence[Span]) -> None:
        """Start the trunk's program, and ahead of it the read of whatever drafts were queued."""
        batch.load(spans, self._stand_ins)
        if self._n_queued:
            self._await_drafts = self._backend.read_later(self.choices, self._max_rows + self._n_queued)
        self._n_queued = 0
        program()

    def _receive_drafts(self) -> None:
        if self._await_drafts:
            self._drafts, self._await_drafts = self._await_drafts()["token"].tolist(), None

    def resolve(self, stand_in: int) -> int | None:
        """Return the token that a queued pass chose, if it chose one. It waits for the drafts, not for the trunk."""
        self._receive_drafts()
        return token if (token := self._drafts[~stand_in]) >= 0 else None

    def choose(self, rules: Sequence[Rule]) -> Callable[[], list[Choice]]:
        """Start to choose from the trunk's logits. The call that it returns waits for that and for the pass."""
        self._receive_drafts()
        if not rules:
            return self._await_pass
        assert self._program is not None
        self._backend.write(self._count, [len(rules)])
        self._load(rules, 0)
        self._program()
        await_choices = self._backend.read_later(self.choices, len(rules))
        return lambda: self._collect(rules, await_choices())

    def _await_pass(self) -> list[Choice]:
        self._backend.wait()
        return []

    def get_logits(self, row: int) -> Bytes:
        return extents.save([self._backend.row_extent(self.logits, row)])

    def put_logits(self, logits: Bytes) -> None:
        """Write logits from `get_logits` back as the first row, for `choose`."""
        extents.restore([self._backend.row_extent(self.logits, 0)], logits)

    def _load(self, rules: Sequence[Rule], first_choice: int) -> None:
        settings, n_adjustments, has_proposals = [], 0, False
        adjustments: list[memoryview] = []
        masks: list[Mask] = []
        for rule in rules:
            if rule.mask is not None and not (masks and rule.mask is masks[-1]):  # inside a string, rows share one
                masks.append(rule.mask)
            settings.append((
                rule.seed, rule.temperature, rule.top_p, rule.min_p,
                min(rule.top_k, self._n_vocab), rule.position, min(rule.n_top, self._max_top),
                n_adjustments, len(rule.adjustments), 0 if rule.mask is None else len(masks), len(rule.proposal),
            ))  # fmt: skip
            if len(rule.adjustments):
                adjustments.append(np.asarray(rule.adjustments, ops.ADJUSTMENT).view(np.uint8).data)
                n_adjustments += len(rule.adjustments)
            has_proposals |= bool(rule.proposal)
        self._backend.write(self._first_choice, [first_choice])
        self._backend.write(self.op.settings, settings)
        if adjustments and (data := b"".join(adjustments)) != self._loaded_adjustments:
            self._load_adjustments(data)
        if masks:
            self._backend.write(self.op.masks, np.stack(masks))
        if has_proposals:
            self._load_proposals(rules)

    def _load_adjustments(self, data: bytes) -> None:
        """Write the rows of `ops.ADJUSTMENT` in `data`. They come as bytes, as NumPy is slow to join such arrays."""
        changes = np.frombuffer(data, ops.ADJUSTMENT)
        if changes["token"].view(np.uint32).max() >= self._n_vocab:
            raise ValueError("an adjustment names a token outside the vocabulary")
        self._backend.write(self.op.adjustments, changes)
        self._loaded_adjustments = data

    def _load_proposals(self, rules: Sequence[Rule]) -> None:
        proposed = np.zeros((len(rules), MAX_PROPOSED), ops.PROPOSED)
        for row, rule in zip(proposed, rules, strict=True):
            row[: len(rule.proposal)] = list(rule.proposal)
        if not 0 <= proposed["token"].min() <= proposed["token"].max() < self._n_vocab:
            raise ValueError("a proposal names a token outside the vocabulary")
        self._backend.write(self.op.proposed, proposed)

    def _collect(self, rules: Sequence[Rule], records: NDArray[Any]) -> list[Choice]:
        chosen = records.tolist()
        choices = [Choice(token if token >= 0 else None, logit - total, []) for token, logit, total in chosen]
        if any(rule.n_top for rule in rules):
            tops = self._backend.read(self.op.top, len(rules))
            for choice, rule, top, (_, _, total) in zip(choices, rules, tops, chosen, strict=True):
                choice.top = [(token, logit - total) for token, logit in top[: rule.n_top].tolist()]
        return choices
