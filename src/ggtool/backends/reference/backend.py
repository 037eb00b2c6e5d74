"""Weights decoded to float32, and ops computed in float64.

Activations are not quantized. Each row is computed alone, so batch width changes no bit.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggtool.backends import ops
from ggtool.backends.base import Item, Program
from ggtool.backends.extents import Extent, HostExtent
from ggtool.backends.host import HostBackend
from ggtool.backends.reference import attention, choose, delta_net, linear, walk
from ggtool.formats.tensors import StoredTensor, TensorType
from ggtool.weights.architecture import DeltaNetShape
from ggtool.weights.codecs import read_floats

_KERNELS: dict[type, Callable[[Any], None]] = {
    ops.Embed: linear.embed,
    ops.Norm: linear.norm,
    ops.LayerNorm: linear.layer_norm,
    ops.Gelu: linear.gelu,
    ops.PickColumns: linear.pick_columns,
    ops.CopyRows: linear.copy_rows,
    ops.Prepare: linear.prepare,
    ops.MatMul: linear.mat_mul,
    ops.SwiGlu: linear.swi_glu,
    ops.StoreKv: attention.store_kv,
    ops.Attention: attention.attention,
    ops.FullAttention: attention.attention,
    ops.BlockConv: linear.block_conv,
    ops.DeltaNet: delta_net.delta_net,
    ops.Choose: choose.choose,
    ops.Walk: walk.walk,
}


class ReferenceBackend(HostBackend):
    name = "reference"
    is_exact = True
    description = "reference (NumPy)"

    def tier_boundary(self, n_cells: int) -> None:
        return None

    def _allocate(self, n_bytes: int, item: Item) -> NDArray[np.uint8]:
        return np.zeros(n_bytes, np.uint8)

    def _matrix_storage(self, tensor: StoredTensor, item: Item) -> NDArray[Any]:
        return self.zeros((tensor.n_rows, tensor.n_columns), np.float32, item)

    def _load_rows(self, tensor: StoredTensor, rows: range, storage: NDArray[Any]) -> None:
        storage[rows.start : rows.stop] = read_floats(tensor, rows)

    def activation_form(self, weight_type: TensorType) -> None:
        return None

    def activations(self, kind: TensorType, max_rows: int, n_columns: int, room: int | None = None) -> ops.Activations:
        return ops.Activations(n_columns, self.zeros((max_rows, n_columns), np.float64, "scratch"))

    def kv_cache(self, shape: ops.KvShape) -> ops.KvCache:
        """Allocate a cache of decoded values, as [slot, key or value, position, head, column].

        It has no tiers, and no ring: those must not change a result.
        """
        sizes = (shape.n_slots, 2, shape.n_positions, shape.n_heads, shape.head_size)
        return ops.KvCache(shape, self.zeros(sizes, np.float32, "kv"))

    def recurrent_state(self, shape: DeltaNetShape, n_slots: int, max_logged: int) -> ops.RecurrentState:
        """Allocate the state as [slot, value head, key, value], and its window and log as [slot, row, qkv ‖ α ‖ β]."""
        state = (n_slots, shape.n_value_heads, shape.head_size, shape.head_size)
        history = (n_slots, shape.conv_size - 1 + max_logged, shape.n_channels + 2 * shape.n_value_heads)
        arrays = [self.zeros(sizes, np.float64, "recurrent") for sizes in (state, history)]
        return ops.RecurrentState(shape, max_logged, arrays)

    def cache_extents(self, cache: ops.KvCache, slot: int, positions: range) -> list[Extent]:
        return [HostExtent(cache.handle[slot, :, positions.start : positions.stop])]

    def state_extents(self, state: ops.RecurrentState, slot: int, n_logged: int) -> list[Extent]:
        committed, history = state.handle
        return [HostExtent(committed[slot]), HostExtent(history[slot, : state.shape.conv_size - 1 + n_logged])]

    def compile(self, program: Sequence[ops.Op], /) -> Program:
        steps = tuple(program)

        def run() -> None:
            # Like any other back end, let NaNs through to `choose`.
            with np.errstate(all="ignore"):
                for op in steps:
                    _KERNELS[type(op)](op)

        return run
