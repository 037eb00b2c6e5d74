"""A cache's two tiers in one range of addresses: pages of VRAM, then pages of pinned host memory."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from ggtool.backends.cuda.driver import attribute, call, cu
from ggtool.backends.gpu.device import CUDA_PAGE_BYTES, DeviceError, Tiers

_LOCATIONS = cu.CUmemLocationType


def _properties(location_type: Any, location_id: int) -> Any:
    properties = cu.CUmemAllocationProp()
    properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = location_type
    properties.location.id = location_id
    return properties


def _host_properties(device: Any) -> Any:
    if attribute(device, "VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED"):
        if attribute(device, "HOST_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED"):  # from CUDA 13
            return _properties(_LOCATIONS.CU_MEM_LOCATION_TYPE_HOST, 0)
        if attribute(device, "HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED"):
            return _properties(_LOCATIONS.CU_MEM_LOCATION_TYPE_HOST_NUMA, max(0, attribute(device, "HOST_NUMA_ID")))
    raise DeviceError("this driver does not offer that")


def _check_pages(properties: Any) -> None:
    minimum = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    status, page_bytes = cu.cuMemGetAllocationGranularity(properties, minimum)
    # Some drivers do not answer for host memory, whose pages are then the device's.
    if status == cu.CUresult.CUDA_SUCCESS and CUDA_PAGE_BYTES % page_bytes:
        raise DeviceError(
            f"this driver maps memory in pages of {page_bytes:,} bytes, and the plan needs {CUDA_PAGE_BYTES:,}"
        )


def _map(address: int, n_bytes: int, properties: Any, undo: ExitStack) -> None:
    handle = call(cu.cuMemCreate, n_bytes, properties, 0)
    try:
        call(cu.cuMemMap, address, n_bytes, 0, handle, 0)
        undo.callback(cu.cuMemUnmap, address, n_bytes)
    finally:
        cu.cuMemRelease(handle)  # the mapping keeps the memory


def map_tiers(tiers: Sequence[Tiers], device: Any, stream: Any, undo: ExitStack) -> None:
    """Reserve and map a range for each cache. The fast cells end where their pages do, and the slow ones follow."""
    on_device, on_host = _properties(_LOCATIONS.CU_MEM_LOCATION_TYPE_DEVICE, int(device)), _host_properties(device)
    _check_pages(on_device)
    _check_pages(on_host)
    access = cu.CUmemAccessDesc()
    access.location.type = _LOCATIONS.CU_MEM_LOCATION_TYPE_DEVICE
    access.location.id = int(device)
    access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE

    for pair in tiers:
        n_bytes = pair.fast.n_bytes + pair.slow.n_bytes
        start = int(call(cu.cuMemAddressReserve, n_bytes, CUDA_PAGE_BYTES, 0, 0))
        undo.callback(cu.cuMemAddressFree, start, n_bytes)
        pair.slow.address = start + pair.fast.n_bytes
        pair.fast.address = pair.slow.address - pair.used_bytes
        _map(start, pair.fast.n_bytes, on_device, undo)
        _map(pair.slow.address, pair.slow.n_bytes, on_host, undo)
        call(cu.cuMemSetAccess, start, n_bytes, [access], 1)
        call(cu.cuMemsetD8Async, start, 0, pair.fast.n_bytes, stream)
        call(cu.cuMemsetD8Async, pair.slow.address, 0, pair.slow.n_bytes, stream)
