"""The interface of a GPU device, which the CUDA and OpenCL drivers implement."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ggtool.backends.gpu.arguments import Region, Structure, declaration
from ggtool.backends.stopwatch import Stopwatch
from ggtool.errors import GgtoolError

Api = Literal["cuda", "opencl"]
ALIGNMENT = 256
CUDA_PAGE_BYTES = 2 << 20  # what virtual memory is mapped in
MAX_QUEUED_UPLOAD = 256 << 10
GRAPH_BYTES_PER_LAUNCH = 10 << 10  # of VRAM. It is the estimate that NVIDIA's CCCL uses for a kernel node


class DeviceError(GgtoolError):
    """A driver call failed."""


class FailedCheckError(DeviceError):
    """A GPU cannot build or run the model's kernels, or they compute wrongly."""


@dataclass(frozen=True)
class DeviceInfo:
    api: Api
    name: str
    driver: str
    memory_bytes: int  # free, where the driver can tell
    is_unified: bool  # its memory is the host's
    shared_bytes: int  # for one group
    arch: int = 0  # CUDA's compute capability, such as 89
    overlaps_launches: bool = False  # a kernel may start before the last one ends
    max_region_bytes: int | None = None
    reports_free_memory: bool = True  # or else `memory_bytes` is the card's size, whatever other programs hold
    may_be_slow: bool = False  # it is of a kind that the CPU can beat


@dataclass(frozen=True)
class Tiers:
    """The two regions of a KV cache that is partly in host memory. The first `used_bytes` of `fast` hold cells."""

    fast: Region
    slow: Region
    used_bytes: int
    staging: Region | None  # where copies of `slow` go
    may_share_range: bool  # see `KvShape`


@dataclass(frozen=True)
class Source:
    """Files of `kernels/`, compiled together after the device's prelude. Their kernels all take `structure`."""

    files: tuple[str, ...]
    structure: type
    macros: tuple[tuple[str, int], ...] = ()

    def text(self, prelude: Sequence[str]) -> str:
        def included(name: str) -> str:
            path = resources.files("ggtool").joinpath("kernels", *name.split("/"))
            return f'#line 1 "{name}"\n{path.read_text(encoding="utf-8")}'

        macros = (f"#define {name} {value}\n" for name, value in self.macros)
        own = map(included, ("common.h", *self.files))
        return "".join([*macros, *map(included, prelude), declaration(self.structure), *own])


@dataclass(frozen=True)
class Launch:
    files: tuple[str, ...]
    macros: Mapping[str, int]
    kernel: str
    groups: tuple[int, int, int]
    n_threads: int
    shared_bytes: int
    arguments: Structure

    @property
    def source(self) -> Source:
        return Source(self.files, type(self.arguments), tuple(self.macros.items()))


@dataclass(frozen=True)
class Copy:
    """Copies a range of one region into another, after the steps before it and beside those that follow."""

    source: Region
    target: Region
    offset: int
    n_bytes: int


@dataclass(frozen=True)
class Arrival:
    """Makes later steps wait for the copies into `target`. Every copy must be awaited."""

    target: Region


Step = Launch | Copy | Arrival


@dataclass(frozen=True)
class Recording:
    play: Callable[[], object]
    discard: Callable[[], None]


class Device(ABC):
    """A GPU with one queue, so calls take effect in order. `close` frees everything, even after a failed call."""

    info: DeviceInfo
    stopwatch: Stopwatch

    @abstractmethod
    def allocate(self, regions: Sequence[Region], tiers: Sequence[Tiers]) -> None: ...

    @abstractmethod
    def release(self) -> None:
        """Free every region and program, and keep the compiled kernels."""

    @abstractmethod
    def upload(self, region: Region, offset: int, data: NDArray[np.uint8]) -> None:
        """Write `data`, which may change once this returns. Up to MAX_QUEUED_UPLOAD bytes, it does not wait."""

    @abstractmethod
    def download(self, region: Region, offset: int, data: NDArray[np.uint8]) -> None:
        """Read into `data`, after waiting for everything before it."""

    def download_later(self, region: Region, data: NDArray[np.uint8]) -> Callable[[], object]:
        """Queue a small download from the region's start, and return the call that waits for it and for nothing later.

        Only one may be pending, of at most MAX_QUEUED_UPLOAD bytes.
        """
        self.download(region, 0, data)
        return lambda: None

    @abstractmethod
    def wait(self) -> None: ...

    def free_bytes(self) -> int | None:
        """Return the memory that is free now, if the driver can tell."""
        return None

    def is_busy(self) -> bool:
        """Whether queued work has yet to finish."""
        return False

    @abstractmethod
    def build(self, sources: Sequence[Source]) -> None:
        """Compile ahead of the first launch."""

    @abstractmethod
    def record(self, steps: Sequence[Step]) -> Recording:
        """Make a graph of launches. Playing it does not wait."""

    def bind(self, steps: Sequence[Step]) -> Callable[[], object]:
        """Return a call that queues the steps one by one. Unlike a graph it takes no device memory, and may copy."""
        return self.record(steps).play

    @abstractmethod
    def close(self) -> None: ...

    def run_once(self, steps: Sequence[Step]) -> None:
        self.bind(steps)()
        self.wait()


@dataclass(frozen=True)
class DeviceExtent:
    device: Device
    region: Region
    offset: int
    n_bytes: int

    def copy_to(self, data: NDArray[np.uint8]) -> None:
        self.device.download(self.region, self.offset, data)

    def copy_from(self, data: NDArray[np.uint8]) -> None:
        self.device.upload(self.region, self.offset, data)
