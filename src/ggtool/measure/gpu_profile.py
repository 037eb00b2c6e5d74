"""Times a GPU's launches: each kernel of a pass, and the rate at which the device can read its memory."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ggtool.backends.gpu.arguments import OutWords, Region, Structure, View, Words
from ggtool.backends.gpu.backend import GpuBackend
from ggtool.backends.gpu.device import ALIGNMENT, Copy, Device, Launch, Recording, Step
from ggtool.backends.gpu.lowering.products import ProductArguments

_N_REPEATS = 3
_READ_THREADS, _READ_GROUP_BYTES = 256, 256 * 8 * 16  # as in read_memory.cl
_READ_BYTES = (2 << 20, 16 << 20, 128 << 20, 1 << 30)
_LONG_READ_SECONDS = 0.05


@dataclass(frozen=True)
class ReadArguments(Structure):
    words: Words
    found: OutWords


def _best_seconds(device: Device, steps: Sequence[Step]) -> float:
    is_graph = all(isinstance(step, Launch) for step in steps)
    recording, times = device.record(steps) if is_graph else Recording(device.bind(steps), lambda: None), []
    for _ in range(_N_REPEATS):
        start = time.perf_counter()
        recording.play()
        device.wait()
        times.append(time.perf_counter() - start)
    recording.discard()
    return min(times)


def read_rate(device: Device) -> float:
    """Return the bytes a second that the device reads. This frees everything on it, to make room.

    It reads 1 GiB, which no cache holds, unless the device is small or so slow that less already takes long.
    """
    limit, rate = min(device.info.memory_bytes // 2, device.info.max_region_bytes or _READ_BYTES[-1]), 0.0
    for n_bytes in (n_bytes for n_bytes in _READ_BYTES if n_bytes <= limit):
        device.release()
        device.allocate([data := Region(n_bytes), found := Region(ALIGNMENT)], [])
        groups = (n_bytes // _READ_GROUP_BYTES, 1, 1)
        launch = Launch(("read_memory.cl",), {}, "read_memory", groups, _READ_THREADS, 0, ReadArguments(data, found))
        seconds = _best_seconds(device, [launch] * 4)
        rate = 4 * n_bytes / seconds
        if seconds > _LONG_READ_SECONDS:
            break
    device.release()
    return rate


def _bytes_read(step: Step) -> int:
    if isinstance(step, Copy):
        return step.n_bytes
    if not (isinstance(step, Launch) and isinstance(own := step.arguments, ProductArguments)):
        return 0
    matrices = (part.weights for part in (own.first, own.second, own.third))
    return sum(matrix.region.n_bytes for matrix in matrices if isinstance(matrix, View))


def replay_by_kernel(backend: GpuBackend) -> dict[str, tuple[float, int]]:
    """Play the trunk's latest pass and its token choice again, one kernel at a time, which garbles the sequence.

    Returns each kernel's seconds, and the bytes of weights that it reads or of the slow tier that it copies.
    """
    by_kernel = defaultdict[str, list[Step]](list)
    for step in (step for program in backend.programs[:2] for step in program.current_steps(backend.device.info)):
        by_kernel[step.kernel if isinstance(step, Launch) else "staging copy"].append(step)
    return {
        name: (_best_seconds(backend.device, steps), sum(map(_bytes_read, steps))) for name, steps in by_kernel.items()
    }
