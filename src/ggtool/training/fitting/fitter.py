"""The steps of gradient descent, with a learning curve and a checkpoint."""

import logging
import math
import pickle
import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import count

import torch

from ggtool.errors import GgtoolError
from ggtool.formats.output import whole_or_nothing
from ggtool.training.fitting.head_weights import fit_projection
from ggtool.training.fitting.network import Network
from ggtool.training.fitting.objective import Batch, Loss, backpropagate, count_agreements, shortlist
from ggtool.training.fitting.optimizer import Optimizer
from ggtool.training.fitting.tables import Tables
from ggtool.training.pace import saving, stage_progress
from ggtool.training.replies import Replies, Rows, count_anchors
from ggtool.training.workspace import Workspace

log = logging.getLogger(__name__)

_WARM_UP_STEPS = 10
_COOLING_SHARE = 0.7  # the last part of the fitting, over which the rate falls to nothing
_VARIATION_FROM = 0.6
_STATE_WEIGHT = 4  # from nothing. A head that others trained has states of its own, which need not be the trunk's
_N_CHECKS = 8
_REGRESSING_SHARE = 0.1  # the most time for `fit_projection`
_REGRESSED_ROWS = 64  # and the most rows, for each column of the hidden state
_MAX_CHECKED = 12  # replies, and at most a tenth of them


@dataclass(frozen=True)
class StepSize:
    n_anchors: int  # rows that a draft starts from
    n_rows: int  # prompts included


@dataclass(frozen=True)
class Schedule:
    is_tuning: bool  # a head that was trained before
    size: StepSize
    start_seconds: float  # on the job's clock
    end_seconds: float
    max_steps: int | None

    def share_done(self, seconds: float, n_steps: int) -> float:
        """Return the share of the fitting that is done. With `max_steps` it goes by steps, so that a run repeats."""
        if seconds >= self.end_seconds:
            return 1
        if self.max_steps:
            return n_steps / self.max_steps
        return (seconds - self.start_seconds) / (self.end_seconds - self.start_seconds)


@dataclass(frozen=True)
class Point:
    """One point of the learning curve."""

    step: int
    minutes: float
    agreement: float  # the share of first drafts that are the trunk's best token, in replies that were not fitted


def learning_rate(width: int, is_tuning: bool) -> float:
    """Return the peak rate. It falls with the width, since a step moves a product by about rate times width."""
    return (0.25 if is_tuning else 1.25) / width


def in_steps(replies: Iterator[Rows], size: StepSize) -> Iterator[list[Rows]]:
    step: list[Rows] = []
    for reply in replies:
        more = [*step, reply]
        if step and (sum(map(count_anchors, more)) > size.n_anchors or sum(map(len, more)) > size.n_rows):
            yield step
            more = [reply]
        step = more
    yield step


class Fitter:
    def __init__(self, network: Network, tables: Tables, replies: Replies, work: Workspace) -> None:
        self._network, self._tables, self._replies, self._work = network, tables, replies, work
        self._optimizer, self._path = Optimizer(network.weights, network.arch.width), work.checkpoint_path
        n_checked = max(1, min(_MAX_CHECKED, len(replies) // 10))
        self._checked = set(random.Random(0).sample(range(len(replies)), n_checked))
        self._fitted = [index for index in range(len(replies)) if index not in self._checked]
        self.n_steps, self._n_read, self.curve = 0, 0, list[Point]()
        if self._path.exists():
            self._restore()

    @property
    def _is_checked(self) -> bool:
        return bool(self.curve) and self.curve[-1].step == self.n_steps

    def _tensors(self) -> dict[str, torch.Tensor]:
        states = self._optimizer.states.items()
        return self._network.weights | {f"{name} {key}": each for name, state in states for key, each in state.items()}

    def _save(self) -> None:
        tensors = {name: tensor.detach() for name, tensor in self._tensors().items()}
        counts = {"n_steps": self.n_steps, "n_read": self._n_read, "curve": list(map(asdict, self.curve))}
        with whole_or_nothing(self._path, sum(tensor.nbytes for tensor in tensors.values()), ()) as file:
            torch.save(counts | {"tensors": tensors}, file)
        self._work.save_progress()

    @torch.no_grad()
    def _restore(self) -> None:
        try:
            saved = torch.load(self._path, map_location="cpu", weights_only=True, mmap=True)
        except (RuntimeError, OSError, EOFError, ValueError, pickle.UnpicklingError):
            log.warning("%s is damaged, so the fitting starts again", self._path)
            return self._work.turn_back(self._work.progress.fitting_since)
        self.n_steps, self._n_read, self.curve = saved["n_steps"], saved["n_read"], [Point(**p) for p in saved["curve"]]
        for name, tensor in self._tensors().items():
            tensor.copy_(saved["tensors"][name])

    def _shuffled(self) -> Iterator[Rows]:
        """Yield the training replies in shuffled laps without end, from where the last step left off."""
        first_lap, skipped = divmod(self._n_read, len(self._fitted))
        for lap in count(first_lap):
            order = random.Random(lap).sample(self._fitted, len(self._fitted))
            yield from (self._replies[index] for index in order[skipped * (lap == first_lap) :])

    def _batches(self, indices: Sequence[int], size: StepSize) -> Iterator[Batch]:
        return (Batch.of(step, self._tables.device) for step in in_steps((self._replies[i] for i in indices), size))

    def _batches_to_regress(self, schedule: Schedule) -> Iterator[Batch]:
        n_rows_left = _REGRESSED_ROWS * self._network.arch.width
        for batch in self._batches(self._fitted, schedule.size):
            yield batch
            n_rows_left -= len(batch.anchors)
            if n_rows_left <= 0 or schedule.share_done(self._work.seconds(), 0) > _REGRESSING_SHARE:
                return

    def _check(self, size: StepSize) -> None:
        n_agreed = n_anchors = 0
        for batch in self._batches(sorted(self._checked), size):
            n_agreed += count_agreements(self._network, self._tables, batch)
            n_anchors += len(batch.anchors)
        self.curve.append(Point(self.n_steps, self._work.seconds() / 60, n_agreed / n_anchors))

    def step(self, replies: list[Rows], rate: float, loss: Loss) -> None:
        batch, generator = Batch.of(replies, self._tables.device), torch.Generator().manual_seed(self.n_steps)
        tokens = shortlist(batch, self._network.arch.n_vocab, generator)
        if not math.isfinite(backpropagate(self._network, self._tables, batch, tokens, loss)):
            raise GgtoolError(f"the loss is NaN or infinite at step {self.n_steps + 1}; is the starting head damaged?")
        self.n_steps += 1
        self._n_read += len(replies)
        self._optimizer.step(rate * min(1, self.n_steps / _WARM_UP_STEPS), self.n_steps)

    def run(self, schedule: Schedule) -> None:
        if not (schedule.is_tuning or self.n_steps):
            fit_projection(self._network, self._tables, self._batches_to_regress(schedule))
        steps = in_steps(self._shuffled(), schedule.size)
        full_rate = learning_rate(self._network.arch.width, schedule.is_tuning)
        with stage_progress("fitting") as show, saving(self._save) as save_if_due:
            while (share := schedule.share_done(self._work.seconds(), self.n_steps)) < 1:
                if share * _N_CHECKS >= len(self.curve) and not self._is_checked:
                    self._check(schedule.size)
                show(share, f"step {self.n_steps:,}, {self.curve[-1].agreement:.1%} of first drafts right")
                rate = full_rate * min(1, (1 - share) / _COOLING_SHARE)
                self.step(next(steps), rate, Loss(share >= _VARIATION_FROM, 0 if schedule.is_tuning else _STATE_WEIGHT))
                save_if_due()
            if not self._is_checked:
                self._check(schedule.size)
