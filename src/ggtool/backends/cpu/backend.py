"""Memory in the layouts of `native/layout.h` and `native/ops.h`, and programs for the C++ executor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggtool import _native
from ggtool.backends.base import Item, Program
from ggtool.backends.cpu.disk_tier import DiskTier
from ggtool.backends.cpu.lowering import lower
from ggtool.backends.extents import Extent, HostExtent, tier_runs
from ggtool.backends.host import HostBackend
from ggtool.backends.ops import Activations, KvCache, KvShape, Op, RecurrentState
from ggtool.backends.panels import CPU_PANELS, PANEL_ROWS, panels_of
from ggtool.backends.repack_cache import RepackCache
from ggtool.formats.tensors import StoredTensor, TensorType
from ggtool.rounding import ceil_div
from ggtool.weights.architecture import DeltaNetShape

LANES = _native.PANEL_ROWS


def _n_panels(n_rows: int) -> int:
    return ceil_div(n_rows, LANES)


@dataclass(frozen=True)
class _CpuProgram:
    executor: _native.Executor
    program: _native.Program
    ops: tuple[Op, ...]  # they own the memory that `program` points into

    def __call__(self) -> None:
        self.executor.run(self.program)


class CpuBackend(HostBackend):
    name = "cpu"

    def __init__(self, n_threads: int, instruction_set: str | None = None, only_count: bool = False) -> None:
        super().__init__(only_count)
        instruction_set = instruction_set or _native.instruction_sets()[0]
        self.description = f"cpu ({instruction_set}, {n_threads} thread{'s' * (n_threads > 1)})"
        self.executor = _native.Executor(n_threads, instruction_set)
        self._repacked = RepackCache(CPU_PANELS)
        self._disk_tiers: list[DiskTier] = []

    def tier_boundary(self, n_cells: int) -> int:
        return n_cells - n_cells % PANEL_ROWS  # the cache is in tiles

    def _allocate(self, n_bytes: int, item: Item) -> NDArray[np.uint8]:
        return _native.allocate(n_bytes)

    def _slow_tier(self, shape: tuple[int, int, int, int], n_fast_tiles: int) -> NDArray[np.uint8]:
        if self.only_count or 0 in shape:
            return self.zeros(shape, np.uint8, "slow_kv")
        self._disk_tiers.append(tier := DiskTier(shape, n_fast_tiles))
        self.ledger["slow_kv"] += tier.tiles.nbytes
        return tier.tiles

    def reserve_disk(self, slot: int, n_positions: int) -> None:
        for tier in self._disk_tiers:
            tier.reserve(slot, _n_panels(n_positions))

    def _matrix_storage(self, tensor: StoredTensor, item: Item) -> NDArray[Any]:
        if self.only_count or (mapped := self._repacked.find(tensor)) is None:
            return self.zeros(CPU_PANELS.shape(tensor), np.uint8, item)
        self.ledger[item] += mapped.nbytes
        return mapped

    def _load_rows(self, tensor: StoredTensor, rows: range, storage: NDArray[Any]) -> None:
        if storage.flags.writeable:  # and so not mapped
            CPU_PANELS.repack(self.executor, tensor, rows, storage[panels_of(rows)])

    def load(self) -> None:
        super().load()
        self._repacked.page_in()

    def activation_form(self, weight_type: TensorType) -> int:
        return _native.group_size(weight_type.ggml_id)

    def activations(self, kind: TensorType, max_rows: int, n_columns: int, room: int | None = None) -> Activations:
        groups = self.zeros((max_rows * _native.activation_row_bytes(kind.ggml_id, n_columns),), np.uint8, "scratch")
        return Activations(n_columns, {"group_size": self.activation_form(kind), "groups": groups})

    def kv_cache(self, shape: KvShape) -> KvCache:
        tile_bytes = sum(
            _native.panel_bytes(kind.ggml_id, shape.head_size) for kind in (shape.key_type, shape.value_type)
        )
        n_tiles = _n_panels(shape.n_cells)
        n_fast_tiles = n_tiles if shape.vram_cells == shape.n_cells else shape.vram_cells // LANES
        tiers = {
            "fast": self.zeros((shape.n_slots, n_fast_tiles, shape.n_heads, tile_bytes), np.uint8, "kv"),
            "slow": self._slow_tier((shape.n_slots, n_tiles - n_fast_tiles, shape.n_heads, tile_bytes), n_fast_tiles),
        }
        return KvCache(shape, tiers)

    def recurrent_state(self, shape: DeltaNetShape, n_slots: int, max_logged: int) -> RecurrentState:
        n_strips = _n_panels(shape.head_size)
        shapes = {
            "state": (n_slots, shape.n_value_heads, n_strips, n_strips * LANES, LANES),
            "history": (n_slots, shape.conv_size - 1 + max_logged, shape.n_channels),
            "gates": (n_slots, shape.n_value_heads, max_logged, 2),
        }
        arrays = {name: self.zeros(sizes, np.float32, "recurrent") for name, sizes in shapes.items()}
        return RecurrentState(shape, max_logged, arrays)

    def cache_extents(self, cache: KvCache, slot: int, positions: range) -> list[Extent]:
        fast, slow = cache.handle["fast"][slot], cache.handle["slow"][slot]
        runs = tier_runs(positions.start // LANES, _n_panels(positions.stop), len(fast), len(fast) + len(slow))
        return [HostExtent((fast if is_fast else slow)[start:stop]) for is_fast, start, stop in runs]

    def state_extents(self, state: RecurrentState, slot: int, n_logged: int) -> list[Extent]:
        committed, history, gates = (state.handle[name][slot] for name in ("state", "history", "gates"))
        views = (committed, history[: state.shape.conv_size - 1 + n_logged], gates[:, :n_logged])
        return [HostExtent(view) for view in views]

    def compile(self, ops: Sequence[Op], /) -> Program:
        program = _native.Program()
        for op in ops:
            program.add(type(op).__name__, lower(op))
        return _CpuProgram(self.executor, program, tuple(ops))
