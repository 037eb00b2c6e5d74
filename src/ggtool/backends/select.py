"""Opens the hardware that a back end's name stands for, and passes over a GPU that fails its check."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TypeVar

from ggtool import system
from ggtool.backends.base import Backend
from ggtool.backends.gpu.device import Device, DeviceError, FailedCheckError

log = logging.getLogger(__name__)

T = TypeVar("T")
GPU_APIS = ("cuda", "opencl")


@dataclass(frozen=True)
class Target:
    """A back end's name and its open device. A GPU back end without a device can only count memory."""

    name: str
    device: Device | None = None
    passed_over: tuple[str, ...] | None = None  # why, for each GPU before it in `auto`. None if it was named

    @property
    def reason(self) -> str:
        """The reason why `auto` came to this target, if it did."""
        found = [f"found {self.device.info.name}"] if self.device else []
        return "" if self.passed_over is None else "; ".join([*self.passed_over, *found])

    @property
    def name_to_reopen(self) -> str:
        """The `--backend` value that opens this target again. A GPU stays under `auto`, as a later check can fail."""
        return "auto" if self.is_gpu and self.passed_over is not None else self.name

    @property
    def is_gpu(self) -> bool:
        return self.name in GPU_APIS

    @property
    def reports_free_memory(self) -> bool:
        """Whether the driver leaves out what other programs hold. Most of OpenCL's report only the card's size."""
        return self.device.info.reports_free_memory if self.device else self.name != "opencl"

    def offered_bytes(self, host_bytes: int) -> int | None:
        """Return the memory that its device offers. CUDA can use all of a unified device's, whatever it reports."""
        if self.device is None:
            return None
        return host_bytes if self.device.info.is_unified and self.name == "cuda" else self.device.info.memory_bytes

    def backend(self, n_threads: int | None = None, only_count: bool = False) -> Backend:
        if self.name == "reference":
            from ggtool.backends.reference.backend import ReferenceBackend

            return ReferenceBackend(only_count)
        if self.name == "cpu":
            from ggtool.backends.cpu.backend import CpuBackend

            return CpuBackend(1 if only_count else n_threads or system.performance_cores(), only_count=only_count)
        from ggtool.backends.gpu.backend import GpuBackend

        return GpuBackend("cuda" if self.name == "cuda" else "opencl", None if only_count else self.device)

    def close(self) -> None:
        if self.device:
            self.device.close()


def open_cuda(index: int = 0) -> Device:
    try:
        from ggtool.backends.cuda.device import CudaDevice
    except ImportError:
        raise DeviceError("ggtool's `cuda` extra is not installed") from None
    return CudaDevice(index)


def open_opencl(index: int = 0, only_gpu: bool = False) -> Device:
    """Open the device of that rank. GPUs come first."""
    from ggtool.backends.opencl.device import OpenClDevice, is_gpu, list_devices

    devices = [device for device in list_devices() if is_gpu(device) or not only_gpu]
    if not devices:
        raise DeviceError(f"no OpenCL driver offers a {'GPU' if only_gpu else 'device'}")
    if index >= len(devices):
        raise DeviceError(f"the last OpenCL device is OpenCL{len(devices) - 1}")
    return OpenClDevice(devices[index])


def _gpus() -> Iterator[tuple[str, Callable[[], Device]]]:
    """Yield the GPUs in the order of `auto`. OpenCL is not loaded unless CUDA is passed over."""
    yield "cuda", open_cuda
    from ggtool.backends.opencl.device import is_gpu, list_devices

    for rank in range(max(1, sum(map(is_gpu, list_devices())))):
        yield "opencl", partial(open_opencl, rank, True)


def _if_faster_than_cpu(device: Device) -> Device:
    """Return the device, or close it and raise DeviceError."""
    if not device.info.may_be_slow:
        return device
    from ggtool.backends.race import speed_over_cpu

    try:
        if (ratio := speed_over_cpu(device)) < 1:
            raise DeviceError(f"{device.info.name} has {ratio:.0%} of the CPU's speed")
    except BaseException:
        device.close()
        raise
    return device


def _first_after(passed_over: tuple[str, ...]) -> Target:
    for api, open_device in islice(_gpus(), len(passed_over), None):
        try:
            return Target(api, _if_faster_than_cpu(open_device()), passed_over)
        except DeviceError as error:
            passed_over += (f"not {api}: {error}",)
    return Target("cpu", None, passed_over)


def open_target(name: str, device: str | None = None) -> Target:
    """Open a back end's first device, or the one of its own that `device` names, such as CUDA1.

    `auto` is CUDA, or else an OpenCL GPU that is not slower than the CPU, or else the CPU.
    """
    if name == "auto":
        return _first_after(())
    if name not in GPU_APIS:
        return Target(name)
    index = device.lower().removeprefix(name) if device else ""
    try:
        return Target(name, (open_cuda if name == "cuda" else open_opencl)(int(index) if index.isdecimal() else 0))
    except DeviceError as error:
        flag = f"--device {device}" if index.isdecimal() else f"--backend {name}"
        raise DeviceError(f"{flag}: {error}" + "; `ggtool doctor` lists the devices" * index.isdecimal()) from None


def next_target(failed: Target) -> Target:
    """Close a GPU that `auto` came to and that failed its check, and open what comes after it."""
    failed.close()
    return _first_after((*(failed.passed_over or ()), f"not {failed.name}: it failed its start-up check"))


def on_sound_device(target: Target, attempt: Callable[[Target], T]) -> T:
    """Call `attempt` on the target, and under `auto` on the next one for as long as a GPU fails its check.

    A target whose attempt fails in any way is closed.
    """
    while True:
        try:
            return attempt(target)
        except BaseException as error:
            if not isinstance(error, FailedCheckError) or target.passed_over is None or not target.is_gpu:
                target.close()
                raise
            log.warning("%s failed its start-up check, so the next back end is tried: %s", target.name, error)
        target = next_target(target)
