"""How many groups of a launch a GeForce multiprocessor holds at once, by NVIDIA's own calculator."""

import ctypes
import re
import subprocess
import tempfile
from functools import cache
from importlib import metadata
from pathlib import Path


@cache
def calculator():
    header = next(file for file in metadata.files("nvidia-cuda-runtime") if file.name == "cuda_occupancy.h").locate()
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".cpp"), Path(folder) / "occupancy.so"
        subprocess.run(["g++", "-shared", "-fPIC", f"-I{header.parent}", source, "-o", library], check=True)
        return ctypes.CDLL(library).count_resident


def count_resident(launch, arch, log):
    """`log` is the assembler's report on the launch's cubin."""
    used = re.search(rf"(?s)Function properties for {launch.kernel}\n.*?Used (\d+) registers([^\n]*)", log)
    static_bytes = sum(map(int, re.findall(r"(\d+) bytes smem", used[2])))
    return calculator()(arch, launch.n_threads, int(used[1]), static_bytes, launch.shared_bytes)
