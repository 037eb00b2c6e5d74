"""The orders in which a GPU's kernels read a matrix."""

from dataclasses import replace

from ggtool import _native
from ggtool.backends.gpu import drafter_types
from ggtool.backends.gpu.layouts import weight_layout
from ggtool.backends.panels import PanelLayout

GPU_PANELS = PanelLayout(
    "gpu",
    str(_native.GPU_LAYOUT_VERSION),
    lambda tensor: weight_layout(tensor.type).panel_bytes(tensor.n_columns),
    _native.Executor.repack_for_gpu,
)
CUDA_DRAFTER_PANELS = replace(
    GPU_PANELS,
    name="matrix units",
    version=f"{GPU_PANELS.version} {drafter_types.VERSION}",
    retyped=drafter_types.for_matrix_units,
)
