"""Kernels to machine code with NVRTC, through a cache on disk. None of this needs a GPU."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cuda.bindings import nvrtc

from ggtool.backends.gpu.device import DeviceError, Source
from ggtool.errors import shortened
from ggtool.store.entries import KERNELS, keep_kernel_file

PRELUDE = ("cuda/ptx.h", "cuda/prelude.h")


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    log: str  # with each kernel's registers and spills


def _call(function: Any, *arguments: object) -> Any:
    try:
        status, *results = function(*arguments)
    except RuntimeError as error:
        raise DeviceError(f"NVRTC is missing; install ggtool's `cuda` extra ({str(error).splitlines()[0]})") from None
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise DeviceError(f"{function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def version() -> tuple[int, int]:
    major, minor = _call(nvrtc.nvrtcVersion)
    return major, minor


def supported_architectures() -> list[int]:
    return [arch for arch in _call(nvrtc.nvrtcGetSupportedArchs) if arch >= 75]


def _fetch(get_size: Any, get: Any, program: Any) -> bytes:
    data = bytearray(_call(get_size, program))
    _call(get, program, data)
    return bytes(data)


def _options(arch: int) -> list[bytes]:
    return [f"--gpu-architecture=sm_{arch}".encode(), b"--std=c++17", b"--fmad=false", b"--ptxas-options=-v"]


def compile_source(source: Source, arch: int) -> Compiled:
    program = _call(nvrtc.nvrtcCreateProgram, source.text(PRELUDE).encode(), source.files[-1].encode(), 0, [], [])
    try:
        options = _options(arch)
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program).decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise DeviceError(f"NVRTC could not compile {source.files[-1]} for sm_{arch}: {shortened(log, 2000)}")
        return Compiled(_fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_cubin(source: Source, arch: int) -> bytes:
    """Return a source's cubin, from the cache if it is intact there. A cache file is a SHA-256 and then the cubin."""
    key = hashlib.sha256(repr((source.text(PRELUDE), _options(arch), version())).encode()).hexdigest()
    path = KERNELS.folder / f"{key[:32]}.cubin"
    with suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[32:]).digest() == entry[:32]:
            return entry[32:]
    cubin = compile_source(source, arch).cubin
    keep_kernel_file(path, hashlib.sha256(cubin).digest() + cubin)
    return cubin
