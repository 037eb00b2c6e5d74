"""A card's memory, and the host memory that its kernels reach over the bus."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggtool import system
from ggtool.backends.cuda.driver import call, cu
from ggtool.backends.cuda.stream import Stream, host_bytes
from ggtool.backends.cuda.tiers import map_tiers
from ggtool.backends.gpu.arguments import Region
from ggtool.backends.gpu.device import DeviceError, Tiers
from ggtool.progress import format_bytes

log = logging.getLogger(__name__)


def free_bytes(device: Any) -> int:
    """Return the VRAM that is free.

    Under Windows, CUDA reports what it would page in for this process. NVML knows what other programs hold.
    """
    own = int(call(cu.cuMemGetInfo)[0])
    if not system.pages_vram():
        return own
    from cuda.bindings import nvml

    bus_id = call(cu.cuDeviceGetPCIBusId, 32, device).split(b"\0")[0].decode()
    try:
        nvml.init_v2()
        try:
            return min(own, int(nvml.device_get_memory_info_v2(nvml.device_get_handle_by_pci_bus_id_v2(bus_id)).free))
        finally:
            nvml.shutdown()
    except (nvml.NvmlError, RuntimeError) as error:
        log.warning("the plan may count on VRAM that other programs hold; pass --vram-free (NVML: %s)", error)
        return own


class Allocator:
    """Allocates a device's VRAM and pinned host memory, and holds them until `close`."""

    def __init__(self, device: Any, stream: Stream, pooled: bool) -> None:
        self._device, self._stream, self._pooled = device, stream, pooled
        self._undo = ExitStack()
        self.pinned: dict[Region, NDArray[np.uint8]] = {}  # what the host reads and writes without the driver

    def _take_vram(self, regions: Sequence[Region]) -> None:
        for pool in filter(None, [regions] if self._pooled else [[region] for region in regions]):
            n_bytes = sum(region.n_bytes for region in pool)
            try:
                address = int(call(cu.cuMemAlloc, n_bytes))
            except DeviceError as error:
                raise DeviceError(f"the card could not allocate {format_bytes(n_bytes)}: {error}") from None
            self._undo.callback(cu.cuMemFree, address)
            call(cu.cuMemsetD8Async, address, 0, n_bytes, self._stream.handle)
            for region in pool:
                region.address, address = address, address + region.n_bytes

    def _pin(self, region: Region) -> None:
        address = int(call(cu.cuMemHostAlloc, region.n_bytes, cu.CU_MEMHOSTALLOC_DEVICEMAP))
        self._undo.callback(cu.cuMemFreeHost, address)
        region.address = int(call(cu.cuMemHostGetDevicePointer, address, 0))
        self.pinned[region] = host_bytes(address, region.n_bytes)
        self.pinned[region].fill(0)

    def _map_tiers(self, tiers: Sequence[Tiers], probe: Callable[[Tiers], None]) -> bool:
        """Put each cache in one range, and return whether the driver both maps the host pages and copies them."""
        with ExitStack() as undo:
            try:
                map_tiers(tiers, self._device, self._stream.handle, undo)
                probe(tiers[0])
            except DeviceError as error:
                log.info("the KV cache's tail is in plain pinned memory, not in one range with the rest: %s", error)
                self._stream.wait()
                return False
            self._undo.enter_context(undo.pop_all())
        return True

    def _pin_tiers(self, tiers: Sequence[Tiers]) -> None:
        self._take_vram([pair.fast for pair in tiers])
        for index, pair in enumerate(tiers):
            try:
                self._pin(pair.slow)
            except DeviceError as error:
                pinned, wanted = (
                    format_bytes(sum(each.slow.n_bytes for each in part)) for part in (tiers[:index], tiers)
                )
                raise DeviceError(
                    f"the driver pinned only {pinned} of the {wanted} of host memory that the KV cache needs "
                    f"(WSL2 often allows about 1 GB); lower -c, or use -ctk q3_0 -ctv q3_0 ({error})"
                ) from None

    def allocate(self, regions: Sequence[Region], tiers: Sequence[Tiers], probe: Callable[[Tiers], None]) -> None:
        """Give every region its address. The tails are pinned first, since nothing else can hold them."""
        self._take_vram([region for region in regions if not region.on_host])
        if tiers and not (all(pair.may_share_range for pair in tiers) and self._map_tiers(tiers, probe)):
            self._pin_tiers(tiers)
        for region in (region for region in regions if region.on_host):
            try:
                self._pin(region)
            except DeviceError as error:
                size = format_bytes(region.n_bytes)
                log.warning("%s could not be pinned on the host, and takes VRAM beyond the plan: %s", size, error)
                self._take_vram([region])
        self._stream.wait()

    def close(self) -> None:
        self.pinned.clear()
        self._undo.close()
