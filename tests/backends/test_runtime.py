"""The CPU back end's threads and memory."""

import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support.backends import count

from ggtool.backends import ops
from ggtool.backends.cpu.backend import CpuBackend
from ggtool.errors import GgtoolError


def norm_program(backend, n_rows):
    x, out = backend.constant(np.full((n_rows, 4), 2, np.float32)), backend.buffer((n_rows, 4))
    op = ops.Norm(count(backend, n_rows), x, backend.constant(np.ones(4, np.float32)), 0, out)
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


def test_more_memory_than_the_machine_has_is_refused_with_numbers():
    with pytest.raises(GgtoolError, match=r"need at least 4398\.\d GB .* this machine has"):
        CpuBackend(1).buffer((1 << 40,))


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(ValueError, match="cannot run the mmx kernels"):
        CpuBackend(1, "mmx")
