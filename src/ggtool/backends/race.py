"""Times a GPU against the CPU on ternary products, which are nearly all of a model's work."""

import logging
import tempfile
import time
from pathlib import Path

import numpy as np

from ggtool import system
from ggtool.backends import ops
from ggtool.backends.base import Backend
from ggtool.backends.cpu.backend import CpuBackend
from ggtool.backends.gpu.backend import GpuBackend
from ggtool.backends.gpu.device import Device
from ggtool.formats.tensors import PTQ1_0, StoredTensor
from ggtool.store.measurements import Measurement
from ggtool.weights.random_blocks import random_blocks

log = logging.getLogger(__name__)

_N_MATRICES, _SHAPE = 12, (8192, 5120)  # 110 MB, which no processor's cache holds
# A turn of a chat, as passes by their rows: a prompt of 1,024 tokens, and a reply of 100 drafted rounds.
_TURN = {128: 8, 4: 100}
_N_REPEATS = 3


def _turn_seconds(backend: Backend, tensor: StoredTensor) -> float:
    max_rows, rng = max(_TURN), np.random.default_rng(0)
    count, out = backend.buffer((1,), np.int32), backend.buffer((max_rows, tensor.n_rows))
    x = backend.constant(rng.standard_normal((max_rows, tensor.n_columns), np.float32))
    prepared = backend.activations(tensor.type, max_rows, tensor.n_columns)
    products = [ops.MatMul(count, (ops.Product(prepared, backend.matrix(tensor)),), (out,)) for _ in range(_N_MATRICES)]
    program = backend.compile([ops.Prepare(count, x, None, 0, None, prepared), *products])
    backend.load()

    def pass_seconds(n_rows: int) -> float:
        start = time.perf_counter()
        backend.write(count, [n_rows])
        program()
        backend.wait()
        return time.perf_counter() - start

    return sum(n_passes * min(map(pass_seconds, [n_rows] * _N_REPEATS)) for n_rows, n_passes in _TURN.items())


def speed_over_cpu(device: Device) -> float:
    """Return how many times as fast as the CPU the device is. The figure is kept, and the device is left empty."""
    n_threads = system.performance_cores()
    measurement = Measurement("race", (device.info.name, device.info.driver, n_threads))
    if (ratio := measurement.recall()) is not None:
        return ratio
    log.info("timing %s against the CPU, once", device.info.name)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "matrix").write_bytes(random_blocks(np.random.default_rng(0), PTQ1_0, *_SHAPE))
        tensor = StoredTensor("matrix", _SHAPE, PTQ1_0, path, 0)
        gpu_seconds = _turn_seconds(GpuBackend(device.info.api, device), tensor)
        device.release()
        ratio = _turn_seconds(CpuBackend(n_threads), tensor) / gpu_seconds
    measurement.keep(ratio)
    return ratio
