"""Repacks a matrix into the panels of 16 rows that kernels read. `native/repack/repack.h` fills them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ggtool import _native
from ggtool.formats.gguf_read import Gguf
from ggtool.formats.tensors import StoredTensor, TensorSpec
from ggtool.rounding import ceil_div

Panels = NDArray[np.uint8]  # [panels, bytes]
PANEL_ROWS = _native.PANEL_ROWS


def row_runs(tensor: TensorSpec) -> list[range]:
    """Split the rows into runs of whole panels, each few enough to hold in memory."""
    return list(tensor.row_ranges(n_weights=1 << 24, multiple=PANEL_ROWS))


def panels_of(rows: range) -> slice:
    return slice(rows.start // PANEL_ROWS, ceil_div(rows.stop, PANEL_ROWS))


@dataclass(frozen=True)
class PanelLayout:
    name: str
    version: str
    panel_bytes: Callable[[TensorSpec], int]
    native_repack: Callable[[_native.Executor, int, bytes, int, int, Panels], None]
    retyped: Callable[[Gguf], Gguf] = lambda file: file  # a file's header, with the types that the panels hold

    def shape(self, tensor: TensorSpec, rows: range | None = None) -> tuple[int, int]:
        return ceil_div(tensor.n_rows if rows is None else len(rows), PANEL_ROWS), self.panel_bytes(tensor)

    def repack(
        self, executor: _native.Executor, tensor: StoredTensor, rows: range, zeros: Panels | None = None
    ) -> Panels:
        """Repack one of `row_runs`, into `zeros` or into new memory."""
        panels = np.zeros(self.shape(tensor, rows), np.uint8) if zeros is None else zeros
        self.native_repack(executor, tensor.type.ggml_id, tensor.read_rows(rows), len(rows), tensor.n_columns, panels)
        return panels


CPU_PANELS = PanelLayout(
    "cpu",
    f"{_native.CPU_LAYOUT_VERSION} {_native.instruction_sets()[0]}",
    lambda tensor: _native.panel_bytes(tensor.type.ggml_id, tensor.n_columns),
    _native.Executor.repack_for_cpu,
)
