"""Where the time of a pass goes, by op on the CPU and by kernel on a GPU, beside what the hardware can do."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from ggtool import _native
from ggtool.backends.base import Backend
from ggtool.backends.cpu.backend import CpuBackend
from ggtool.backends.gpu.backend import GpuBackend
from ggtool.errors import GgtoolError
from ggtool.measure import gpu_profile


@dataclass(frozen=True)
class OpTime:
    """The time of all ops of one kind in a pass. Its bytes are those of weights, caches and state, not activations.

    A GPU counts only the bytes of weights and of staging copies, and no multiply-adds.
    """

    ms: float
    bytes_per_second: float
    multiply_adds_per_second: float


@dataclass(frozen=True)
class PassTime:
    """The profile of one pass, as means over the repeats. The roofs are the best of several runs on the same threads.

    A shared machine's bandwidth can change by half within a minute, so each pass has the roofs measured just after it.
    A GPU has no room for that while it holds the model, so its roofs are 0 until `with_read_rate`.
    """

    ms: float
    outside_native_ms: float
    ops: dict[str, OpTime]  # the slowest first
    roof_bytes_per_second: float = 0
    roof_multiply_adds_per_second: float = 0  # of int8


def _mean_ms(action: Callable[[], object], n_repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(n_repeats):
        action()
    return 1000 * (time.perf_counter() - start) / n_repeats


def time_by_op(executor: _native.Executor, action: Callable[[], object], n_repeats: int) -> PassTime:
    executor.start_profile()
    ms = _mean_ms(action, n_repeats)
    ops = {
        name: OpTime(1000 * seconds / n_repeats, n_bytes / seconds, n_multiply_adds / seconds)
        for name, (seconds, n_bytes, n_multiply_adds) in sorted(
            executor.stop_profile().items(), key=lambda op: -op[1][0]
        )
        if seconds > 0
    }
    return PassTime(ms, ms - sum(op.ms for op in ops.values()), ops, *executor.measure_roofs())


def time_pass(backend: Backend, action: Callable[[], object], n_repeats: int) -> PassTime:
    """Profile what `action` runs, which on a GPU must be a single pass of the trunk."""
    if isinstance(backend, CpuBackend):
        return time_by_op(backend.executor, action, n_repeats)
    if not isinstance(backend, GpuBackend):
        raise GgtoolError(f"--profile cannot time the ops of the {backend.name} back end")
    ms = _mean_ms(action, n_repeats)
    kernels = sorted(gpu_profile.replay_by_kernel(backend).items(), key=lambda kernel: -kernel[1][0])
    ops = {name: OpTime(1000 * seconds, n_bytes / seconds, 0) for name, (seconds, n_bytes) in kernels}
    # Kernels that overlap in a whole pass can add up to more than it.
    return PassTime(ms, max(0, ms - sum(op.ms for op in ops.values())), ops)


def read_rate(backend: Backend) -> float:
    """Return the bytes a second that the back end's device can read, or 0. On a GPU this unloads the model."""
    if isinstance(backend, GpuBackend):
        return gpu_profile.read_rate(backend.device)
    return backend.executor.measure_roofs()[0] if isinstance(backend, CpuBackend) else 0


def with_read_rate(passes: dict[str, PassTime], backend: Backend) -> dict[str, PassTime]:
    """Give a GPU's passes their roof, which unloads the model."""
    if not isinstance(backend, GpuBackend):
        return passes
    roof = read_rate(backend)
    return {label: replace(timed, roof_bytes_per_second=roof) for label, timed in passes.items()}


def profile_lines(passes: Mapping[str, PassTime]) -> Iterator[str]:
    """Yield a table for each pass, after an empty line."""

    def rate(value: float, roof: float) -> str:
        return f"{value / 1e9:>9.1f}{value / roof:>9.0%}" if value and roof else " " * 18

    for label, timed in passes.items():
        byte_roof, work_roof = timed.roof_bytes_per_second, timed.roof_multiply_adds_per_second
        work_titles = f"{'G ops/s':>9}{'of roof':>9}" * bool(work_roof)
        yield f"\n{label:<21}{'ms':>10}{'share':>8}{'GB/s':>9}{'of roof':>9}{work_titles}"
        for name, op in timed.ops.items():
            rates = rate(op.bytes_per_second, byte_roof) + rate(op.multiply_adds_per_second, work_roof)
            yield f"  {name:<19}{op.ms:>10.2f}{op.ms / timed.ms:>8.1%}{rates}".rstrip()
        yield f"  {'outside native code':<19}{timed.outside_native_ms:>10.2f}{timed.outside_native_ms / timed.ms:>8.1%}"
        work = f", {work_roof / 1e9:.0f} G int8 multiply-adds a second" * bool(work_roof)
        yield f"  roofs: {byte_roof / 1e9:.1f} GB/s read{work}"
