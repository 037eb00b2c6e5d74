"""What the shared GPU code needs from a driver."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ggtool.errors import GgtoolError

Api = Literal["cuda", "opencl"]
ALIGNMENT = 256
CUDA_PAGE_BYTES = 2 << 20  # what virtual memory is mapped in


class DeviceError(GgtoolError):
    """A driver call failed."""


@dataclass(frozen=True)
class DeviceInfo:
    api: Api
    name: str
    driver: str
    memory_bytes: int  # free, where the driver can tell
    is_unified: bool  # its memory is the host's
    shared_bytes: int  # for one group
    has_matrix_units: bool


@dataclass(eq=False)
class Region:
    """Zeroed device memory. `address` is the device's own, and is set when it allocates."""

    n_bytes: int
    address: Any = None


@dataclass(frozen=True)
class Tiers:
    """A cache with a part in host memory. The first `used_bytes` of `fast` hold cells."""

    fast: Region
    slow: Region
    used_bytes: int


@dataclass(frozen=True)
class Source:
    """Files of `kernels/`, compiled together after the device's prelude, with these macros."""

    files: tuple[str, ...]
    macros: tuple[tuple[str, int], ...] = ()

    def text(self, prelude: Sequence[str]) -> str:
        folder = resources.files("ggtool").joinpath("kernels")
        parts = [f"#define {name} {value}\n" for name, value in self.macros]
        for name in (*prelude, "common.h", *self.files):
            parts += [f'#line 1 "{name}"\n', folder.joinpath(name).read_text(encoding="utf-8")]
        return "".join(parts)


@dataclass(frozen=True)
class Launch:
    """An argument is a region, None for a null pointer, a 32-bit int or a 32-bit float."""

    source: Source
    kernel: str
    groups: tuple[int, int, int]
    n_threads: int
    shared_bytes: int
    arguments: tuple[Region | int | float | None, ...]


@dataclass(frozen=True)
class Copy:
    """The same bytes of one region into another."""

    source: Region
    target: Region
    offset: int
    n_bytes: int


Step = Launch | Copy


class Device(ABC):
    """One queue: calls take effect in order. `close` frees everything, even after a failed call."""

    info: DeviceInfo

    @abstractmethod
    def allocate(self, regions: Sequence[Region], tiers: Sequence[Tiers]) -> None: ...

    @abstractmethod
    def release(self) -> None:
        """Free every region and program, and keep the compiled kernels."""

    @abstractmethod
    def upload(self, region: Region, offset: int, data: NDArray[np.uint8]) -> None:
        """`data` may be changed as soon as this returns."""

    @abstractmethod
    def download(self, region: Region, offset: int, data: NDArray[np.uint8]) -> None:
        """Waits for everything before it."""

    @abstractmethod
    def build(self, sources: Sequence[Source]) -> None:
        """Compile ahead of the first launch."""

    @abstractmethod
    def record(self, steps: Sequence[Step]) -> "Recording": ...

    @abstractmethod
    def close(self) -> None: ...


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


@dataclass(frozen=True)
class Recording:
    play: Callable[[], None]
    discard: Callable[[], None]
