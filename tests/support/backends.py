"""Every back end that this machine can run, and a way to hold them to one another."""

import os
import platform
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import cache
from importlib import metadata
from pathlib import Path
from unittest import mock

import fake_cuda
import numpy as np
import pytest

from ggtool import _native
from ggtool.backends.cpu.backend import CpuBackend
from ggtool.backends.gpu.backend import GpuBackend
from ggtool.backends.gpu.device import DeviceError, DeviceInfo
from ggtool.backends.select import Target, open_opencl
from ggtool.engine.build.assembly import assemble, lay_out
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.tensors import F32
from ggtool.models.batch import Capacity, Span
from ggtool.models.chooser import Chooser, Rule
from ggtool.models.mtp import MtpHead
from ggtool.models.trunk import Trunk
from ggtool.models.weights import Weights
from ggtool.recipe.files import resolve_settings
from support.flagship import write_flagship_header

GPUS = ["opencl", "cuda"]
OPEN_DEVICES = []
FAST_BACKENDS = ["cpu", *GPUS]
BACKENDS = ["reference", *FAST_BACKENDS]
every_fast_backend = pytest.mark.parametrize("name", FAST_BACKENDS)


@cache
def real_gpu_error():
    """Why there is no real CUDA device, or None. Another process asks, so that this one can still load the fake."""
    script = "from ggtool.backends.select import open_cuda; open_cuda()"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    return result.stderr.splitlines()[-1] if result.returncode else None


def require_cuda_test_extra():
    for package in ("cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-runtime", "nvidia-cuda-nvdisasm"):
        if not any(metadata.distributions(name=package)):
            pytest.skip("needs the cuda-test extra", allow_module_level=True)


def fake_driver():
    require_cuda_test_extra()
    if platform.machine() != "x86_64" or sys.platform != "linux" or real_gpu_error() is None:
        pytest.skip("the fake CUDA driver needs x86-64 Linux, and no real card")
    return fake_cuda.install()


def open_opencl_or_skip():
    try:
        return open_opencl()
    except DeviceError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


def _open_device(api):
    if api == "opencl":
        device = open_opencl_or_skip()
        # The fake CUDA driver runs the shared kernels with subgroups, so PoCL runs them without.
        if "-DON_CPU" in device._options and "-DSUBGROUPS" in device._options:
            device._options.remove("-DSUBGROUPS")
        return device
    if real_gpu_error():
        fake_driver()
    from ggtool.backends.cuda.device import CudaDevice

    return CudaDevice(pooled=False)


@cache
def device_of(api):
    """One for the whole run, so that kernels compile once. CUDA is a real card if there is one, else the fake."""
    OPEN_DEVICES.append(_open_device(api))
    return OPEN_DEVICES[-1]


def target_of(name):
    return Target(name, device_of(name) if name in GPUS else None)


def open_backend(name, n_threads=2):
    return target_of(name).backend(n_threads)


def card(arch):
    """What lowering needs to know of a CUDA architecture, or with 0 of the smallest OpenCL GPU."""
    shared_bytes = 32 << 10 if arch == 0 else 64 << 10 if arch < 80 else 227 << 10 if arch == 90 else 99 << 10
    api = "cuda" if arch else "opencl"
    return DeviceInfo(api, "any", "", 0, False, shared_bytes, arch, arch >= 90, reports_free_memory=arch > 0)


@cache
def flagship(api, recipe="12gb-262k", n_slots=1):
    """A back end that only counts, with the 27B's programs. The trunk's is the first."""
    with tempfile.TemporaryDirectory() as folder:
        file = read_gguf(write_flagship_header(Path(folder) / "27b.gguf"), header_only=True)
    backend = GpuBackend(api)
    settings = replace(resolve_settings(recipe, {}).engine(), n_slots=n_slots)
    assemble(file, backend, lay_out(file, settings, is_gpu=True))
    return backend


@cache
def flagship_launches(arch, recipe="12gb-262k"):
    """A launch of every kernel that the 27B can need."""
    device = card(arch)
    return [launch for program in flagship(device.api, recipe).programs for launch in program.launches(device)]


def same_bits(a, b):
    return a.shape == b.shape and a.tobytes() == b.tobytes()


def on_every_kernel_set(name, compute):
    """compute(backend). On the CPU it runs for each instruction set and thread count, and all must agree."""
    if name != "cpu":
        return compute(open_backend(name))
    results = {
        kernels: compute(CpuBackend(1 + index, kernels))
        for index, kernels in enumerate(_native.instruction_sets()[::-1])
    }
    for kernels, result in results.items():
        assert same_bits(result, results["portable"]), f"{kernels} differs from portable"
    return results["portable"]


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def count(backend, n):
    return backend.constant(np.array([n], np.int32))


class Model:
    """A trunk, and its head if asked for, that give back logits for every row.

    They choose no tokens, which for hundreds of rows would be much of the work of a simulated GPU.
    """

    def __init__(
        self, path, backend, with_head=False, kv_type=F32, max_rows=320, n_slots=1, n_positions=512, **options
    ):
        self.backend = open_backend(backend) if isinstance(backend, str) else backend
        capacity = Capacity(n_positions, n_slots, max_rows, max_rows, 8, kv_type, kv_type, **options)
        self.trunk = Trunk(Weights(read_gguf(path), self.backend), capacity)
        with mock.patch.object(Chooser, "record", Chooser.record_logits):
            self.head = MtpHead(self.trunk) if with_head else None
        self.backend.reserve_graphs(max_rows)
        self.backend.load()

    def run(self, part, spans):
        n_outputs = sum(span.n_outputs for span in spans)
        if part is self.trunk:
            part.start(spans)
            part.chooser.choose([])()
        else:
            part.run(spans, [Rule()] * n_outputs)
        return self.backend.read(self.trunk.chooser.logits, n_outputs)

    def logits(self, tokens, position=0, part=None, **options):
        return self.run(part or self.trunk, [Span(0, position, [int(t) for t in tokens], len(tokens), **options)])

    def hidden(self, n_rows):
        return self.backend.read(self.trunk.chooser.hidden, n_rows)
