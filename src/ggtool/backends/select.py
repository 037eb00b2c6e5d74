"""From the name of a back end to the back end."""

from ggtool import system
from ggtool.backends.base import Backend


def open_backend(name: str, n_threads: int | None = None) -> Backend:
    if name == "reference":
        from ggtool.backends.reference.backend import ReferenceBackend

        return ReferenceBackend()
    from ggtool.backends.cpu.backend import CpuBackend

    return CpuBackend(n_threads or system.physical_cores())
