"""A slot is one sequence's place in the KV cache and the recurrent state. Checkpoints are host copies of that."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ggtool.backends.extents import Bytes
from ggtool.engine.job import Job


@dataclass(frozen=True, eq=False)
class DrafterState:
    origin: int
    end: int
    data: Bytes


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A host copy of the state at `length` tokens, which could not be recovered once the sequence has gone past it."""

    length: int
    n_kept: int
    state: Bytes
    drafters: Mapping[str, DrafterState]


@dataclass(eq=False)
class Slot:
    index: int
    job: Job | None = None
    consumed: list[int] = field(default_factory=list)  # the tokens that the trunk has read and kept
    owner: str = ""  # of the request that brought them
    n_kept: int = 0  # the accepted drafts that end `consumed`, which the next pass folds into the recurrent state
    n_prompt: int = 0  # of its last job
    last_used: int = 0  # the serial number of its last request
    checkpoints: list[Checkpoint] = field(default_factory=list)  # in order of length
    parting: int = 0  # the length that its job's prompt shares with the nearest other conversation
    cuts: list[int] = field(default_factory=list)  # the lengths still to come that want a checkpoint

    @property
    def running(self) -> Job:
        assert self.job is not None
        return self.job
