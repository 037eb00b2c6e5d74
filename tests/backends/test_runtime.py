"""The CPU back end's threads, and the check that every fast back end can be put to."""

import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support.backends import count, every_fast_backend, open_backend

from ggtool.backends import ops
from ggtool.backends.check import Coverage, disagreement, kernel_errors
from ggtool.backends.cpu.backend import CpuBackend
from ggtool.formats.tensors import BF16, PTQ1_0, Q8_0


def norm_program(backend, n_rows):
    x, out = backend.constant(np.full((n_rows, 4), 2, np.float32)), backend.buffer((n_rows, 4))
    op = ops.Norm(count(backend, n_rows), x, backend.constant(np.ones(4, np.float32)), 0, out)
    backend.load()
    return backend.compile([op] * 500), out


def test_more_threads_than_cores_finish_every_item():
    backend = CpuBackend(16)
    for n_rows in (2, 3, 17, 200):
        program, out = norm_program(backend, n_rows)
        program()
        assert (backend.read(out, n_rows) == 1).all()


@pytest.mark.skipif(sys.platform != "linux", reason="reads thread states from /proc")
def test_idle_threads_sleep_and_end_with_their_back_end():
    def threads():
        return set(Path("/proc/self/task").iterdir())

    def eventually(holds):
        return any(holds() or time.sleep(0.01) for _ in range(3000))

    before = threads()
    program, _ = norm_program(CpuBackend(4), 64)
    workers = threads() - before
    assert len(workers) == 3
    for _ in range(2):
        program()
        assert eventually(lambda: all("State:\tS" in (worker / "status").read_text() for worker in workers))
    del program
    assert eventually(lambda: not workers & threads())


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(ValueError, match="cannot run the mmx kernels"):
        CpuBackend(1, "mmx")


@every_fast_backend
def test_the_check_at_start_passes_and_repeats_to_the_bit(name):
    """It has dead rows in every launch, which is where PoCL has miscompiled kernels."""
    coverage = Coverage(
        frozenset([PTQ1_0]), frozenset([(Q8_0, Q8_0, 64)]), frozenset([20]), gates=frozenset([(PTQ1_0, BF16)])
    )
    first, *others = (kernel_errors(open_backend(name), coverage) for _ in range(2 if name == "cuda" else 6))
    assert disagreement(first) is None and others == [first] * len(others)
    assert "1 of 2 checks" in disagreement({"right": 0.01, "not a number": float("nan")})
