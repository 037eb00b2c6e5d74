"""From the name of a back end to the hardware that it will run on."""

from dataclasses import dataclass

from ggtool import system
from ggtool.backends.base import Backend
from ggtool.backends.gpu.device import Device, DeviceError

GPU_APIS = ("cuda", "opencl")


@dataclass(frozen=True)
class Target:
    """A GPU back end without its device can only count."""

    name: str
    device: Device | None = None
    reason: str = ""  # why `auto` came to this

    @property
    def is_gpu(self) -> bool:
        return self.name in GPU_APIS

    def backend(self, n_threads: int | None = None, only_count: bool = False) -> Backend:
        if self.name == "reference":
            from ggtool.backends.reference.backend import ReferenceBackend

            return ReferenceBackend(only_count)
        if self.name == "cpu":
            from ggtool.backends.cpu.backend import CpuBackend

            return CpuBackend(1 if only_count else n_threads or system.physical_cores(), only_count=only_count)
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


def open_opencl(gpus_only: bool = False) -> Device:
    from ggtool.backends.opencl.device import OpenClDevice, is_gpu, list_devices

    devices = [device for device in list_devices() if is_gpu(device) or not gpus_only]
    if not devices:
        raise DeviceError(f"no OpenCL driver offers a {'GPU' if gpus_only else 'device'}")
    return OpenClDevice(devices[0])


def open_target(name: str) -> Target:
    """`auto` is CUDA, or else an OpenCL GPU, or else the CPU."""
    if name not in ("auto", *GPU_APIS):
        return Target(name)
    passed_over: list[str] = []
    for api in GPU_APIS if name == "auto" else (name,):
        try:
            device = open_cuda() if api == "cuda" else open_opencl(gpus_only=name == "auto")
        except DeviceError as error:
            if name != "auto":
                raise DeviceError(f"--backend {name}: {error}") from None
            passed_over.append(f"not {api}: {error}")
        else:
            return Target(api, device, "; ".join([*passed_over, f"found {device.info.name}"]) if name == "auto" else "")
    return Target("cpu", reason="; ".join(passed_over))
