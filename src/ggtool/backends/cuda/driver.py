"""The one check that every CUDA driver call passes through."""

from typing import Any

from cuda.bindings import driver as cu

from ggtool.backends.gpu.device import DeviceError

__all__ = ["attribute", "call", "cu"]


def call(function: Any, *arguments: object) -> Any:
    """Returns what follows the status: nothing, one value or several."""
    status, *results = function(*arguments)
    if status != cu.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"CUDA's {function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def attribute(device: Any, name: str) -> int:
    """0 for an attribute that the bindings or the driver are too old to know."""
    if (known := getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}", None)) is None:
        return 0
    status, value = cu.cuDeviceGetAttribute(known, device)
    return int(value) if status == cu.CUresult.CUDA_SUCCESS else 0
