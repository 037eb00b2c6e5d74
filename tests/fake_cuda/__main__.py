"""`python -m fake_cuda FOLDER ARGUMENTS` is `ggtool ARGUMENTS` on the fake driver, whose kernels are kept in FOLDER."""

import sys
from pathlib import Path

import fake_cuda
from ggtool.cli.app import main

fake_cuda.folder = Path(sys.argv.pop(1))
fake_cuda.install()
main()
