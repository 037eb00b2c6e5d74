"""Gives every Python that has this folder on its path a card of the tests' fake CUDA driver, which runs no kernel.

The card's size is in the file `size` of the folder $FAKE_CARD. There each process keeps the bytes that it holds of the
card in a file that is named for its id.
"""

import os
import threading
import time
from pathlib import Path
from unittest import mock

import fake_cuda

from ggtool.backends.cuda.device import CudaDevice
from ggtool.backends.gpu import tuning
from ggtool.backends.gpu.backend import GpuBackend
from ggtool.engine.engine import Engine

folder = fake_cuda.folder = Path(os.environ["FAKE_CARD"])
driver = fake_cuda.install()
driver.set(hollow=1, total_bytes=int((folder / "size").read_text()))
# On the processor, the 27B's kernels would take hours.
for owner, name in (
    (GpuBackend, "check_kernels"),
    (tuning, "tune"),
    (CudaDevice, "run_once"),
    (Engine, "watch_for_slowdown"),
):
    mock.patch.object(owner, name).start()
GpuBackend._load_rows = lambda *_: None  # the model's file is a hole


def report() -> None:
    with (folder / str(os.getpid())).open("wb", buffering=0) as file:
        while True:
            os.pwrite(file.fileno(), b"%20d" % driver["device_bytes"], 0)
            time.sleep(0.05)


threading.Thread(target=report, daemon=True).start()
