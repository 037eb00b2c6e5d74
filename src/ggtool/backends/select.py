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
        """The `--backend` that comes to this again.

        `opencl` means the first such GPU, so only `auto` comes to a later one. A CUDA card stays under `auto` too,
        since it can still fail while its variants are timed.
        """
        if self.passed_over is None:
            return self.name
        return "auto" if self.name == "cuda" or (self.name == "opencl" and len(self.passed_over) > 1) else self.name

    @property
    def is_gpu(self) -> bool:
        return self.name in GPU_APIS

    @property
    def reports_free_memory(self) -> bool:
        """Whether the driver leaves out what other programs hold. OpenCL reports only the card's size."""
        return self.name != "opencl"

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


def open_cuda() -> Device:
    try:
        from ggtool.backends.cuda.device import CudaDevice
    except ImportError:
        raise DeviceError("ggtool's `cuda` extra is not installed") from None
    return CudaDevice()


def open_opencl(gpu: int | None = None) -> Device:
    """Open the best device of any kind, or else the GPU of that rank."""
    from ggtool.backends.opencl.device import OpenClDevice, is_gpu, list_devices

    devices = [device for device in list_devices() if is_gpu(device) or gpu is None]
    if not devices:
        raise DeviceError(f"no OpenCL driver offers a {'device' if gpu is None else 'GPU'}")
    return OpenClDevice(devices[gpu or 0])


def _gpus() -> Iterator[tuple[str, Callable[[], Device]]]:
    """Yield the GPUs in the order of `auto`. OpenCL is not loaded unless CUDA is passed over."""
    yield "cuda", open_cuda
    from ggtool.backends.opencl.device import is_gpu, list_devices

    for rank in range(max(1, sum(map(is_gpu, list_devices())))):
        yield "opencl", partial(open_opencl, rank)


def _first_after(passed_over: tuple[str, ...]) -> Target:
    for api, open_device in islice(_gpus(), len(passed_over), None):
        try:
            return Target(api, open_device(), passed_over)
        except DeviceError as error:
            passed_over += (f"not {api}: {error}",)
    return Target("cpu", None, passed_over)


def open_target(name: str) -> Target:
    """Open a back end's device. `auto` is CUDA, or else an OpenCL GPU, or else the CPU."""
    if name == "auto":
        return _first_after(())
    try:
        return Target(name, open_cuda() if name == "cuda" else open_opencl() if name == "opencl" else None)
    except DeviceError as error:
        raise DeviceError(f"--backend {name}: {error}") from None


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
            if not isinstance(error, FailedCheckError) or target.passed_over is None:
                target.close()
                raise
            log.warning("%s failed its start-up check, so the next back end is tried: %s", target.name, error)
        target = next_target(target)
