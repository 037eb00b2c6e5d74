"""Write a model's kernel-order cache for a back end."""

from dataclasses import dataclass
from pathlib import Path

from ggtool.backends.panels import CPU_PANELS, GPU_PANELS, PanelLayout
from ggtool.backends.repack_cache import repacked_bytes, write_repacked
from ggtool.backends.select import GPU_APIS, open_target
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import read_gguf


@dataclass(frozen=True)
class Repacked:
    backend: str  # `cpu`, or `gpu`, which CUDA and OpenCL share
    bytes: int


def layout_for(backend: str) -> PanelLayout | None:
    """Only `auto` looks at the hardware. The reference reads the file as it is."""
    if backend == "auto":
        target = open_target(backend)
        target.close()
        backend = target.name
    return GPU_PANELS if backend in GPU_APIS else CPU_PANELS if backend == "cpu" else None


def repack(path: Path, backend: str) -> Repacked:
    model, layout = read_gguf(path), layout_for(backend)
    if layout is None:
        raise GgtoolError(f"the {backend} back end has no order of its own to repack into")
    write_repacked(model, layout)
    return Repacked(layout.name, repacked_bytes(model, layout))
