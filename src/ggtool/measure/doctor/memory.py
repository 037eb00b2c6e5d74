"""The Memory check: what the device really took is within the plan."""

import psutil

from ggtool.backends.gpu.backend import GpuBackend
from ggtool.engine.engine import Engine
from ggtool.measure.doctor.verdict import Verdict, judged
from ggtool.progress import format_gib


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def check_memory(engine: Engine, resident_before: int) -> Verdict:
    """Compare the fall in a card's free memory since it was opened, or else the growth of this process."""
    backend, planned = engine.backend, engine.plan.device_bytes
    if not isinstance(backend, GpuBackend):
        taken, advice = resident_bytes() - resident_before, "leave room for that with a lower --ram-free"
    elif (free_bytes := backend.device.free_bytes()) is None:
        return Verdict("Memory", "skipped", f"the plan is {format_gib(planned)}; this driver does not say what it took")
    else:
        taken = backend.device.info.memory_bytes - free_bytes
        reserve_mib = (engine.plan.items["reserve"] + taken - planned >> 20) + 64
        advice = f"unless another program took some meanwhile, pass --vram-reserve {reserve_mib}MiB"
    summary = f"it took {format_gib(taken)}, and the plan allows {format_gib(planned)}"
    return judged("Memory", taken <= planned, summary, {"taken_bytes": taken, "planned_bytes": planned}, advice)
