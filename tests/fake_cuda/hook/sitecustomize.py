"""Gives the fake driver to each model's process that has this folder and `tests` on its path."""

import os
import sys
from pathlib import Path

if any(argument.endswith(":host_model") for argument in sys.orig_argv):
    import fake_cuda

    fake_cuda.folder = Path(os.environ["FAKE_CUDA_FOLDER"])
    fake_cuda.install()
