"""An OpenCL device as a queue of launches."""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from ggtool.backends.gpu.arguments import Region, fields_of, values_of
from ggtool.backends.gpu.device import (
    MAX_QUEUED_UPLOAD,
    Device,
    DeviceError,
    DeviceInfo,
    Launch,
    Recording,
    Source,
    Step,
    Tiers,
)
from ggtool.backends.stopwatch import Stopwatch
from ggtool.errors import shortened
from ggtool.progress import format_bytes

_MAX_UNFINISHED_UPLOADS = 256
_FORCE_HOST_MEMORY_INTEL = 1 << 20
# Platforms that offer a card again beside its maker's driver, often with more memory than that reports.
_TRANSLATION_LAYERS = ("OpenCLOn12", "clvk")  # over Direct3D 12 and Vulkan
_MESA_DRIVERS = ("rusticl", "Clover")


@contextmanager
def _checked(action: str) -> Iterator[None]:
    """Turn OpenCL's errors into a DeviceError that names the action. Every driver call is made inside this."""
    try:
        yield
    except cl.Error as error:
        raise DeviceError(f"OpenCL could not {action}: {shortened(' '.join(str(error).split()), 600)}") from None


def _rank(device: Any) -> tuple[int, ...]:
    platform, is_integrated = device.platform.name, bool(device.host_unified_memory)
    demerits = (not is_gpu(device), platform in _TRANSLATION_LAYERS, is_integrated, platform in _MESA_DRIVERS)
    return (*demerits, -device.global_mem_size)


def list_devices() -> list[Any]:
    """List the devices, best first: GPUs before the rest, discrete before integrated, and the maker's driver first."""
    devices = []
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # how the loader says that there is no driver
        return []
    for platform in platforms:
        with suppress(cl.Error):  # a driver without its hardware
            devices += platform.get_devices()
    return sorted(devices, key=_rank)


def is_gpu(device: Any) -> bool:
    return bool(device.type & cl.device_type.GPU)


def _free_bytes(device: Any) -> int | None:
    """Return the memory that is free, which only AMD's driver reports: in KiB, followed by the largest free block."""
    if "cl_amd_device_attribute_query" in device.extensions.split():
        with suppress(cl.Error):
            return int(min(1024 * device.global_free_memory_amd[0], device.global_mem_size))
    return None


def describe(device: Any) -> DeviceInfo:
    platform, free_bytes, is_unified = device.platform.name, _free_bytes(device), bool(device.host_unified_memory)
    return DeviceInfo(
        "opencl",
        device.name.strip(),
        f"{platform}, {device.driver_version}",
        device.global_mem_size if free_bytes is None else free_bytes,
        is_unified,
        device.local_mem_size,
        max_region_bytes=device.max_mem_alloc_size,
        reports_free_memory=free_bytes is not None,
        may_be_slow=is_unified or platform in (*_TRANSLATION_LAYERS, "Apple"),
    )


def host_flags(extensions: str) -> int:
    """Return the flags for a buffer in host memory. Intel's driver would keep it in VRAM, unless forced."""
    is_intel = "cl_intel_mem_force_host_memory" in extensions.split()
    return int(cl.mem_flags.ALLOC_HOST_PTR) | _FORCE_HOST_MEMORY_INTEL * is_intel


def build_options(name: str, version: str, extensions: str) -> list[str]:
    """Return the compiler's options for the integer dot product and the subgroups that a device offers."""
    offered, options = set(extensions.split()), []
    if "cl_khr_integer_dot_product" in offered:
        options.append("-DDOT_KHR")
    elif "cl_nv_device_attribute_query" in offered:
        options.append("-DDOT_NVIDIA")
    elif re.match(r"gfx1[12]\d\d", name):
        options.append("-DDOT_AMD_RDNA3")
    elif re.match(r"gfx(90[68a]|9[45]\d|101[12]|103\d)", name):
        options.append("-DDOT_AMD")
    if offered & {"cl_khr_subgroups", "cl_intel_subgroups"}:
        options.append("-DSUBGROUPS")
    standard = re.match(r"OpenCL ([23])\.", version)
    return options + ([f"-cl-std=CL{standard[1]}.0"] if standard and options else [])


def source_text(source: Source) -> str:
    """Return the source, with macros that pass its structure field by field. A pointer is a buffer and an offset."""
    parameters, assignments = [], []
    for index, field in enumerate(fields_of(source.structure)[0]):
        if field.is_pointer:
            parameters.append(f"__global uchar* field{index}, int offset{index}")
            assignments.append(f"args.{field.path} = (__global {field.c_type}*)(field{index} + offset{index})")
        else:
            parameters.append(f"{field.c_type} field{index}")
            assignments.append(f"args.{field.path} = field{index}")
    macros = f"#define FIELDS {', '.join(parameters)}\n#define ASSIGN_FIELDS {'; '.join(assignments)}\n"
    return macros + source.text(["prelude_opencl.h"])


class _Markers(Stopwatch):
    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self._markers: list[Any] = []

    def start(self) -> None:
        self._markers = []
        self.stop()

    def stop(self) -> None:
        with _checked("mark its queue"):
            self._markers.append(cl.enqueue_marker(self._queue))

    def seconds(self) -> float:
        with _checked("time its work"):
            self._markers[-1].wait()
            return float(self._markers[-1].profile.end - self._markers[0].profile.end) / 1e9


class OpenClDevice(Device):
    def __init__(self, device: Any) -> None:
        with _checked(f"open {device.name}"):
            self.info = describe(device)
            self._context = cl.Context([device])
            self._queue = cl.CommandQueue(self._context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        self.stopwatch = _Markers(self._queue)
        self._uploads: list[Any] = []  # their events keep their bytes alive, and wait when they are dropped
        self._last_launch: Any = None  # its event
        self._host_flags = host_flags(device.extensions)
        self._options = build_options(device.name, device.version, device.extensions)
        self._options += [] if is_gpu(device) else ["-DON_CPU"]
        self._programs: dict[Source, Any] = {}
        self._buffers: list[Any] = []

    def _allocate(self, region: Region) -> None:
        flags = cl.mem_flags.READ_WRITE | self._host_flags * region.on_host
        with _checked(f"allocate {format_bytes(region.n_bytes)}"):
            region.address = cl.Buffer(self._context, flags, region.n_bytes)
            self._buffers.append(region.address)
            # This also makes a lazy driver commit the memory now.
            cl.enqueue_fill_buffer(self._queue, region.address, np.zeros(1, np.uint32), 0, region.n_bytes).wait()

    def allocate(self, regions: Sequence[Region], tiers: Sequence[Tiers]) -> None:
        for region in (*regions, *(pair.fast for pair in tiers), *(pair.slow for pair in tiers)):
            self._allocate(region)

    def release(self) -> None:
        with suppress(cl.Error):
            self._queue.finish()
        self._uploads.clear()
        while self._buffers:
            self._buffers.pop().release()

    def close(self) -> None:
        self.release()

    def upload(self, region: Region, offset: int, data: NDArray[np.uint8]) -> None:
        with _checked("write to the device"):
            if len(data) > MAX_QUEUED_UPLOAD or len(self._uploads) == _MAX_UNFINISHED_UPLOADS:
                cl.enqueue_copy(self._queue, region.address, data, dst_offset=offset)
                self._uploads.clear()
            else:
                own = data.copy()
                self._uploads.append(
                    cl.enqueue_copy(self._queue, region.address, own, dst_offset=offset, is_blocking=False)
                )

    def download(self, region: Region, offset: int, data: NDArray[np.uint8]) -> None:
        with _checked("read from the device"):
            cl.enqueue_copy(self._queue, data, region.address, src_offset=offset)
        self._uploads.clear()

    def download_later(self, region: Region, data: NDArray[np.uint8]) -> Callable[[], object]:
        with _checked("read from the device"):
            arrival = cl.enqueue_copy(self._queue, data, region.address, is_blocking=False)
        n_before = len(self._uploads)

        def collect() -> None:
            with _checked("read from the device"):
                arrival.wait()
            del self._uploads[:n_before]

        return collect

    def free_bytes(self) -> int | None:
        return _free_bytes(self._context.devices[0])

    def is_busy(self) -> bool:
        with _checked("ask about its queue"):
            return bool(self._last_launch and self._last_launch.command_execution_status > 0)  # 0 is complete

    def wait(self) -> None:
        with _checked("finish its work"):
            self._queue.finish()
        self._uploads.clear()

    def build(self, sources: Sequence[Source]) -> None:
        for source in sources:
            if source not in self._programs:
                with (
                    _checked(f"compile {source.files[-1]}"),
                    warnings.catch_warnings(action="ignore", category=cl.CompilerWarning),
                ):
                    self._programs[source] = cl.Program(self._context, source_text(source)).build(self._options)

    def _bind(self, launch: Launch) -> tuple[Any, tuple[int, ...], tuple[int, ...]]:
        """Return a launch's kernel object, with its arguments set once, and its global and local sizes."""
        kernel: Any = cl.Kernel(self._programs[launch.source], launch.kernel)
        values: list[Any] = []
        for field, value in values_of(launch.arguments):
            if field.is_pointer:
                values += [value.region.address, np.int32(value.offset)] if value else [None, np.int32(0)]
            else:
                values.append(np.int32(value) if field.c_type == "int" else np.float32(value))
        for index, value in enumerate([*values, cl.LocalMemory(max(16, launch.shared_bytes))]):
            kernel.set_arg(index, value)
        return kernel, (launch.groups[0] * launch.n_threads, *launch.groups[1:]), (launch.n_threads, 1, 1)

    def record(self, steps: Sequence[Step]) -> Recording:
        launches = [step for step in steps if isinstance(step, Launch)]
        assert len(launches) == len(steps), "kernels read the slow tier in place"
        self.build([launch.source for launch in launches])
        with _checked("prepare its kernels"):
            bound = list(map(self._bind, launches))

        def play() -> None:
            with _checked("launch a kernel"):
                for kernel, n_items, group_size in bound:
                    self._last_launch = cl.enqueue_nd_range_kernel(self._queue, kernel, n_items, group_size)
                self._queue.flush()

        return Recording(play, bound.clear)
