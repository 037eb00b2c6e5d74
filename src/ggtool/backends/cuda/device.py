"""A CUDA device, with each recording a captured graph."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggtool import system
from ggtool.backends.cuda import compiler
from ggtool.backends.cuda.driver import attribute, call, cu
from ggtool.backends.cuda.memory import Allocator, free_bytes
from ggtool.backends.cuda.probe import probe_copies
from ggtool.backends.cuda.stream import CopyStream, EventStopwatch, Stream
from ggtool.backends.gpu.arguments import Region, fields_of, values_of
from ggtool.backends.gpu.device import Device, DeviceError, DeviceInfo, Launch, Recording, Source, Step, Tiers


def count_devices() -> int:
    try:
        call(cu.cuInit, 0)
    except RuntimeError:
        raise DeviceError("no NVIDIA driver is installed") from None
    return int(call(cu.cuDeviceGetCount))


def _target_architecture(device: Any, name: str, driver_version: int) -> int:
    """Return the architecture to compile for. Machine code runs on later minor versions of its own major one."""
    major, minor = attribute(device, "COMPUTE_CAPABILITY_MAJOR"), attribute(device, "COMPUTE_CAPABILITY_MINOR")
    usable = [arch for arch in compiler.supported_architectures() if arch // 10 == major and arch % 10 <= minor]
    if not usable:
        raise DeviceError(f"{name} is sm_{major}{minor}; the kernels need sm_75 or later, and an NVRTC that knows it")
    if driver_version // 1000 < compiler.version()[0]:
        raise DeviceError(
            f"the driver is for CUDA {driver_version // 1000} and NVRTC for CUDA {compiler.version()[0]}; "
            "update the driver, or install ggtool's `cuda12` extra in place of `cuda`"
        )
    return max(usable)


def _packed(launch: Launch) -> bytearray:
    data = bytearray(fields_of(launch.source.structure)[1])
    for field, value in values_of(launch.arguments):
        if not field.is_pointer:
            struct.pack_into(field.c_type[0], data, field.offset, value)
        elif value:
            struct.pack_into("Q", data, field.offset, value.region.address + value.offset)
    return data


def _launch(configuration: Any, function: Any, arguments: bytearray) -> None:
    addresses = (ctypes.c_void_p * 1)(ctypes.addressof(ctypes.c_char.from_buffer(arguments)))
    call(cu.cuLaunchKernelEx, configuration, function, ctypes.addressof(addresses), 0)


class CudaDevice(Device):
    """An open card, for the thread that opened it. `index` counts among the cards that CUDA sees."""

    def __init__(self, index: int = 0, pooled: bool = True) -> None:
        """Open the card. Pooled regions share one allocation, which saves rounding but blinds a memory checker."""
        if index >= (n_devices := count_devices()):
            raise DeviceError(f"the NVIDIA driver sees {n_devices or 'no'} device{'s' * (n_devices > 1)}")
        self._device = device = call(cu.cuDeviceGet, index)
        name = call(cu.cuDeviceGetName, 256, device).split(b"\0")[0].decode(errors="replace")
        version = call(cu.cuDriverGetVersion)
        self.arch = _target_architecture(device, name, version)
        self._modules: dict[Source, Any] = {}
        self._functions: dict[tuple[Source, str], Any] = {}
        self._graphs: set[Any] = set()
        with ExitStack() as undo:
            context = call(cu.cuDevicePrimaryCtxRetain, device)
            undo.callback(cu.cuDevicePrimaryCtxRelease, device)
            call(cu.cuCtxSetCurrent, context)
            self._queue = Stream(undo)
            self._stream, self.stopwatch = self._queue.handle, EventStopwatch(self._queue, undo)
            self._copier, self._memory = CopyStream(self._queue, undo), Allocator(device, self._queue, pooled)
            undo.callback(self.release)
            self.info = DeviceInfo(
                api="cuda",
                name=name,
                driver=f"CUDA {version // 1000}.{version % 1000 // 10}, sm_{self.arch}",
                memory_bytes=free_bytes(device),
                is_unified=bool(attribute(device, "INTEGRATED")),
                shared_bytes=attribute(device, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
                arch=self.arch,
                overlaps_launches=self.arch >= 90 and version >= 12030,  # older drivers cannot capture that
            )
            self._lifetime = undo.pop_all()

    def allocate(self, regions: Sequence[Region], tiers: Sequence[Tiers]) -> None:
        self._memory.allocate(regions, tiers, partial(probe_copies, self))

    def release(self) -> None:
        cu.cuStreamSynchronize(self._stream)
        cu.cuStreamSynchronize(self._copier.handle)  # a pass that failed may not have awaited its copy
        for graph in list(self._graphs):
            self._destroy(graph)
        self._memory.close()

    def close(self) -> None:
        self._lifetime.close()

    def upload(self, region: Region, offset: int, data: NDArray[np.uint8]) -> None:
        if (pinned := self._memory.pinned.get(region)) is None:
            return self._queue.upload(region.address + offset, data)
        self.wait()
        pinned[offset : offset + len(data)] = data

    def download(self, region: Region, offset: int, data: NDArray[np.uint8]) -> None:
        if (pinned := self._memory.pinned.get(region)) is None:
            call(cu.cuMemcpyDtoHAsync, data.ctypes.data, region.address + offset, data.nbytes, self._stream)
        self.wait()
        if pinned is not None:
            data[:] = pinned[offset : offset + len(data)]

    def download_later(self, region: Region, data: NDArray[np.uint8]) -> Callable[[], object]:
        return self._queue.download_later(region.address, data)

    def wait(self) -> None:
        self._queue.wait()

    def free_bytes(self) -> int:
        return free_bytes(self._device)

    def is_busy(self) -> bool:
        return self._queue.is_busy()

    def _compile(self, source: Source) -> bytes:
        return compiler.cached_cubin(source, self.arch)

    def build(self, sources: Sequence[Source]) -> None:
        missing = [source for source in dict.fromkeys(sources) if source not in self._modules]
        if not missing:
            return
        with ThreadPoolExecutor(system.physical_cores()) as pool:
            for source, image in zip(missing, pool.map(self._compile, missing), strict=True):
                self._modules[source] = call(cu.cuModuleLoadData, image)
                self._lifetime.callback(cu.cuModuleUnload, self._modules[source])

    def _function(self, launch: Launch) -> Any:
        key = (source := launch.source, launch.kernel)
        if key not in self._functions:
            function = call(cu.cuModuleGetFunction, self._modules[source], launch.kernel.encode())
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(cu.cuFuncSetAttribute, function, limit, self.info.shared_bytes)
            self._functions[key] = function
        return self._functions[key]

    def _issuer(self, step: Step, previous: Step | None) -> Callable[[], object]:
        """Return the call that queues a step. Whatever a capture does not allow is done here."""
        if not isinstance(step, Launch):
            return self._copier.issuer(step)
        configuration = cu.CUlaunchConfig()
        configuration.gridDimX, configuration.gridDimY, configuration.gridDimZ = step.groups
        configuration.blockDimX, configuration.blockDimY, configuration.blockDimZ = step.n_threads, 1, 1
        configuration.sharedMemBytes, configuration.hStream = step.shared_bytes, self._stream
        if self.info.overlaps_launches and isinstance(previous, Launch):
            overlap = cu.CUlaunchAttribute()
            overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            configuration.attrs, configuration.numAttrs = [overlap], 1
        return partial(_launch, configuration, self._function(step), _packed(step))

    def bind(self, steps: Sequence[Step]) -> Callable[[], object]:
        self.build([step.source for step in steps if isinstance(step, Launch)])
        issuers = list(map(self._issuer, steps, [None, *steps]))

        def issue_all() -> None:
            for issue in issuers:
                issue()

        return issue_all

    def record(self, steps: Sequence[Step]) -> Recording:
        issue_all = self.bind(steps)
        call(cu.cuStreamBeginCapture, self._stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            issue_all()
        except BaseException:
            status, partial_graph = cu.cuStreamEndCapture(self._stream)
            if status == cu.CUresult.CUDA_SUCCESS:
                cu.cuGraphDestroy(partial_graph)
            raise
        graph = call(cu.cuStreamEndCapture, self._stream)
        try:
            executable = call(cu.cuGraphInstantiate, graph, 0)
        finally:
            cu.cuGraphDestroy(graph)
        self._graphs.add(executable)
        return Recording(partial(call, cu.cuGraphLaunch, executable, self._stream), partial(self._destroy, executable))

    def _destroy(self, graph: Any) -> None:
        self._graphs.remove(graph)
        cu.cuGraphExecDestroy(graph)  # if it is still running, the driver frees it afterwards
