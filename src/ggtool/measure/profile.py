"""Where the time of a pass goes on the CPU, beside what the hardware can do."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from ggtool import _native


@dataclass(frozen=True)
class OpTime:
    """Every op of one kind in a pass. Bytes are those of weights, caches and state; activations do not count."""

    ms: float
    bytes_per_second: float
    multiply_adds_per_second: float


@dataclass(frozen=True)
class PassTime:
    """Means over the repeats. The roofs are the best of several runs on the same threads.

    A shared machine's bandwidth can change by half within a minute, so each pass has the roofs measured just after it.
    """

    ms: float
    outside_native_ms: float
    ops: dict[str, OpTime]  # the slowest first
    roof_bytes_per_second: float
    roof_multiply_adds_per_second: float  # of int8


def time_by_op(executor: _native.Executor, action: Callable[[], object], n_repeats: int) -> PassTime:
    executor.start_profile()
    start = time.perf_counter()
    for _ in range(n_repeats):
        action()
    wall_seconds = time.perf_counter() - start
    ops = {
        name: OpTime(1000 * seconds / n_repeats, n_bytes / seconds, n_multiply_adds / seconds)
        for name, (seconds, n_bytes, n_multiply_adds) in sorted(
            executor.stop_profile().items(), key=lambda op: -op[1][0]
        )
        if seconds > 0
    }
    ms = 1000 * wall_seconds / n_repeats
    return PassTime(ms, ms - sum(op.ms for op in ops.values()), ops, *executor.measure_roofs())
