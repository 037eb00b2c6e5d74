"""An engine's slots and counters, for the terminal and the status routes."""

from dataclasses import dataclass, field

from ggtool.engine.request import Request, Timings
from ggtool.engine.settings import MAX_DRAFT
from ggtool.engine.slot import Slot


@dataclass(frozen=True)
class SlotStatus:
    """A snapshot of one slot. The request and its figures are those of the running job, if there is one."""

    id: int
    n_positions: int  # in use
    n_fast_positions: int  # of those, in the fast tier
    is_processing: bool = False
    task_id: int = -1
    request: Request | None = None
    timings: Timings | None = None
    n_decoded: int = 0
    n_remain: int = -1

    @staticmethod
    def of(slot: Slot, vram_cells: int | None) -> "SlotStatus":
        job, length = slot.job, len(slot.consumed)
        place = (slot.index, length, length if vram_cells is None else min(length, vram_cells))
        if job is None or job.is_over:
            return SlotStatus(*place)
        return SlotStatus(*place, True, job.id, job.request, job.timings, job.timings.n_predicted, job.n_wanted)


@dataclass(frozen=True)
class Status:
    slots: list[SlotStatus]
    totals: Timings  # over the requests that have ended
    n_passes: int  # of the trunk
    n_processing: int
    n_waiting: int
    rounds: "RoundCounts"


@dataclass
class RoundCounts:
    n_busy_slots: int = 0  # summed over the rounds
    longest: int = 0  # the longest sequence so far, in tokens
    n_drafts: int = 0
    n_accepted_at: list[int] = field(default_factory=lambda: [0] * MAX_DRAFT)  # each place in a draft

    def add(self, length: int, n_verified: int = 0, n_accepted: int = 0) -> None:
        """Count one slot's part in a pass, after which its sequence has `length` tokens."""
        self.n_busy_slots += 1
        self.longest = max(self.longest, length)
        if n_verified:
            self.n_drafts += 1
            for place in range(min(MAX_DRAFT, n_accepted)):
                self.n_accepted_at[place] += 1
