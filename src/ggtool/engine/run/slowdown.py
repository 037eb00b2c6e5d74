"""Warns once when a GPU decodes far more slowly than it did at the start, and names the likely cause."""

import logging
import time
from collections.abc import Collection

from ggtool import system
from ggtool.engine.slot import Slot
from ggtool.models.batch import Span
from ggtool.models.chooser import Rule
from ggtool.models.trunk import Trunk

log = logging.getLogger(__name__)

_MAX_ROWS = 8  # a pass up to this wide is bound by memory, so its time hardly depends on its rows
_FACTOR = 3
_N_IN_A_ROW = 64  # slow passes. A grammar's late masks hold up only a few


def time_narrow_pass(trunk: Trunk) -> float:
    """Return the best of a few times. It overwrites slot 0."""
    capacity, times = trunk.recorder.capacity, []
    tokens = [0] * min(max(2, capacity.max_outputs), _MAX_ROWS, capacity.n_positions)
    for _ in range(4):
        start = time.perf_counter()
        trunk.run([Span(0, 0, tokens, n_outputs=1)], [Rule()])
        times.append(time.perf_counter() - start)
    log.debug("a pass of %d rows takes %.1f ms", len(tokens), 1000 * min(times))
    return min(times)


class SlowdownWatch:
    """Compares decoding passes with the start's, allowing for the KV cache that each must read as well."""

    def __init__(self, trunk: Trunk, start_seconds: float) -> None:
        capacity, ledger = trunk.recorder.capacity, trunk.recorder.backend.ledger
        position_bytes = (ledger["kv"] + ledger["slow_kv"]) / (capacity.n_slots * capacity.n_positions)
        self._start_seconds, self._position_seconds = start_seconds, start_seconds * position_bytes / ledger["weights"]
        self._vram_cells = capacity.n_positions if capacity.vram_cells is None else capacity.vram_cells
        self._n_slow, self._has_warned = 0, False

    def _cause(self, depth: int) -> str:
        if depth > self._vram_cells:
            return (
                f"the conversation has {depth:,} positions, and those past {self._vram_cells:,} are in the KV cache's "
                "slow tier; a smaller cache type (-ctk, -ctv) keeps more of them in VRAM"
            )
        if system.pages_vram():
            return "Windows may be paging VRAM; close other programs that use the card, or raise --vram-reserve"
        return "another program may be using the card, or it may be too hot"

    def note(self, slots: Collection[Slot], n_rows: int, seconds: float) -> None:
        """Take the time of a pass in which those slots only decoded."""
        if self._has_warned or n_rows > _MAX_ROWS:
            return
        depths = [len(slot.consumed) for slot in slots]
        is_slow = seconds > _FACTOR * (self._start_seconds + self._position_seconds * sum(depths))
        self._n_slow = self._n_slow + 1 if is_slow else 0
        if self._n_slow == _N_IN_A_ROW:
            self._has_warned = True
            times = 1000 * seconds, 1000 * self._start_seconds
            log.warning(
                "a decoding step takes %.0f ms, against %.0f ms at the start: %s", *times, self._cause(max(depths))
            )
