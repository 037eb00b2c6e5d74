"""One sequence's place in the KV cache and the recurrent state, and host copies of that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ggtool.backends.extents import Bytes
from ggtool.engine.job import Job


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    """Of their common prefix. Both must be lists, which compare in blocks at the speed of C."""
    n, start = min(len(a), len(b)), 0
    while start + 1024 <= n and a[start : start + 1024] == b[start : start + 1024]:
        start += 1024
    return next((i for i in range(start, n) if a[i] != b[i]), n)


@dataclass(frozen=True, eq=False)
class DrafterState:
    origin: int
    end: int
    data: Bytes


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """What could not be had back once a sequence has gone past `length`."""

    length: int
    n_kept: int
    state: Bytes
    drafters: Mapping[str, DrafterState]


@dataclass(eq=False)
class Slot:
    index: int
    job: Job | None = None
    consumed: list[int] = field(default_factory=list)  # the tokens that the trunk has read and kept
    n_kept: int = 0  # the last of those: accepted drafts, which the next pass folds into the recurrent state
    n_prompt: int = 0  # of its last job
    last_used: int = 0  # counted in requests
    checkpoints: list[Checkpoint] = field(default_factory=list)  # by length
    cuts: list[int] = field(default_factory=list)  # the lengths still to come that want a checkpoint

    @property
    def running(self) -> Job:
        assert self.job is not None
        return self.job
