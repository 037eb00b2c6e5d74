"""Lists the devices that this machine can run on, says what is missing, and checks each one's kernels."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

from ggtool import system
from ggtool.backends.check import EVERYTHING, disagreement, kernel_errors
from ggtool.backends.gpu.device import Device, DeviceError
from ggtool.backends.opencl.device import OpenClDevice, list_devices
from ggtool.backends.select import Target, next_target, open_cuda, open_target
from ggtool.progress import format_gib


@dataclass(frozen=True)
class Finding:
    backend: str
    status: Literal["ok", "missing", "failed"]
    device: str | None
    detail: str
    name: str | None = None  # for --device


def _examine(target: Target, name: str) -> Finding:
    backend = target.backend()
    described = f"{backend.description}, {format_gib(system.memory_bytes())}"
    if device := target.device:
        memory = "the host's memory" if device.info.is_unified else format_gib(device.info.memory_bytes)
        described = f"{device.info.name}, {memory}, {device.info.driver}"
    try:
        errors = kernel_errors(backend, EVERYTHING)
    except DeviceError as error:
        return Finding(target.name, "failed", described, str(error), name)
    finally:
        target.close()
    if problem := disagreement(errors):
        return Finding(target.name, "failed", described, problem, name)
    return Finding(target.name, "ok", described, f"{len(errors)} kernel checks agree with the reference", name)


def _examine_device(api: str, name: str, open_device: Callable[[], Device]) -> Finding:
    try:
        return _examine(Target(api, open_device()), name)
    except DeviceError as error:
        return Finding(api, "missing", None, str(error))


def _count_cuda_devices() -> int:
    with suppress(ImportError, DeviceError):
        from ggtool.backends.cuda.device import count_devices

        return count_devices()
    return 0


def findings() -> Iterator[Finding]:
    yield _examine(Target("cpu"), "CPU")
    for index in range(max(1, _count_cuda_devices())):  # with none, opening the first says what is missing
        yield _examine_device("cuda", f"CUDA{index}", partial(open_cuda, index))
    for index, device in enumerate(devices := list_devices()):
        yield _examine_device("opencl", f"OpenCL{index}", partial(OpenClDevice, device))
    if not devices:
        yield Finding("opencl", "missing", None, "no OpenCL driver offers a device; install your GPU maker's")


def automatic_choice(found: Iterable[Finding] = ()) -> str:
    failed = [finding.device or "" for finding in found if finding.status == "failed"]
    target = open_target("auto")
    while target.device and any(
        each.startswith(f"{target.device.info.name},") and each.endswith(target.device.info.driver) for each in failed
    ):
        target = next_target(target)
    target.close()
    return f"{target.name} ({target.reason})"
