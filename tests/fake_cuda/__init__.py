"""A fake CUDA driver that runs the real kernel sources on the CPU, behind the real cuda-bindings.

It checks the host code, the indexing and the fragment layouts. It cannot show that a card agrees.
"""

import ctypes
import hashlib
import os
import shutil
import subprocess
from functools import cache
from importlib import metadata
from pathlib import Path

from filelock import FileLock

from ggtool.backends.gpu.arguments import fields_of

HERE = Path(__file__).parent
DEFAULTS = {
    "devices": 1, "arch": 89, "driver_version": 13000, "integrated": 0, "host_vmm": 1, "numa_vmm": 1,
    "total_bytes": 12 << 30, "pin_limit": 64 << 30, "page_bytes": 2 << 20, "lost": 0, "fail_at": -1,
    "fallible_calls": 0, "violations": 0, "graphs_made": 0, "copied_bytes": 0, "downloaded_bytes": 0,
    "waits": 0, "uploads": 0, "overlapped_launches": 0, "hollow": 0, "refused_copies": 0, "dropped_copies": 0,
}  # fmt: skip
# The bits of the last two knobs: the copies of mapped host pages that fail, and those that silently do nothing.
PAGEABLE_UPLOAD, PINNED_UPLOAD, DOWNLOAD, STAGING, MEMSET = (1 << bit for bit in range(5))
IS_SANITIZED = "asan" in os.environ.get("LD_PRELOAD", "")
_FLAGS = ["-std=c++20", "-fPIC", "-mavx2", "-mfma", "-mf16c", "-ffp-contract=off", "-fno-strict-aliasing", f"-I{HERE}"]
_FLAGS += ["-fuse-ld=gold"] if shutil.which("ld.gold") else []  # it links each small kernel in a third of the time
_SANITIZED = ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# This makes each load and store a call, which fibers.cpp answers.
_WATCHED = ["-O1", "-fsanitize=kernel-address", "--param=asan-instrumentation-with-call-threshold=0"]
folder = None  # for what is compiled. The processes of one run share it


def _built(name, *arguments, source=None):
    environment = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}
    with FileLock(folder / f"{name}.lock"):
        if not (path := folder / name).exists():
            command = ["g++", *_FLAGS, *map(str, arguments), "-o", path]
            subprocess.run(command, input=source, text=True, check=True, env=environment)
    return path


class FakeDriver:
    """Once this is loaded, cuda-bindings finds it in place of a real driver for the rest of the process."""

    def __init__(self):
        header = next(file for file in metadata.files("nvidia-cuda-runtime") if file.name == "cuda.h").locate()
        name = "libcuda.so.1"
        path = _built(
            name,
            *_SANITIZED * IS_SANITIZED,
            "-O0",
            "-shared",
            HERE / "driver.cpp",
            f"-I{header.parent}",
            f"-Wl,-soname,{name}",
        )
        self._objects = [
            _built(f"{part}.o", "-O3", "-c", "-fvisibility=hidden", HERE / f"{part}.cpp")
            for part in ("fibers", "matrix")
        ]
        self._library = ctypes.CDLL(path)
        self._library.fake_get.restype = ctypes.c_longlong
        self.reset()

    def __getitem__(self, name):
        return self._library.fake_get(name.encode())

    def set(self, **knobs):
        for name, value in knobs.items():
            self._library.fake_set(name.encode(), ctypes.c_longlong(value))

    def reset(self):
        self.set(**DEFAULTS)

    def image(self, source, arch, edit=lambda text: text):
        """What takes the place of a cubin. From sm_90, where launches overlap, its every access is watched."""
        # Shared kernels are the same for every card before that.
        arch = 900 if arch >= 90 else 800 if arch >= 80 or not source.files[-1].endswith(".cu") else 750
        fields, n_bytes = fields_of(source.structure)
        pointers = ", ".join(f"offsetof(Arguments, {field.path})" for field in fields if field.is_pointer)
        checks = [f"sizeof(Arguments) == {n_bytes}", *(f"offsetof(Arguments, {f.path}) == {f.offset}" for f in fields)]
        text = f'#define POINTER_OFFSETS {pointers}\n#include "device.h"\n{edit(source.text(["cuda/prelude.h"]))}'
        text += f"static_assert({' && '.join(checks)});\n"
        name = f"{hashlib.sha256(text.encode()).hexdigest()[:16]}-{arch}.so"
        flags = _WATCHED if arch == 900 else _SANITIZED if IS_SANITIZED else ["-O2"]
        flags = [*flags, "-shared", "-fvisibility=hidden", f"-D__CUDA_ARCH__={arch}"]
        return bytes(_built(name, *flags, *self._objects, "-xc++", "-", source=text)) + b"\0"


@cache
def install():
    from ggtool.backends.cuda.device import CudaDevice

    driver = FakeDriver()
    CudaDevice._compile = lambda device, source: driver.image(source, device.arch)
    return driver
