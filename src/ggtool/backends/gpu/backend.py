"""The back end for any GPU. Without a device it can only count."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ggtool import _native, system
from ggtool.backends.base import SLOW_ITEMS, Backend, Item, Pass, Program, Room
from ggtool.backends.extents import Extent, tier_runs
from ggtool.backends.gpu import tuning
from ggtool.backends.gpu.arguments import Region
from ggtool.backends.gpu.device import (
    ALIGNMENT,
    CUDA_PAGE_BYTES,
    GRAPH_BYTES_PER_LAUNCH,
    Api,
    Device,
    DeviceError,
    DeviceExtent,
    FailedCheckError,
    Tiers,
)
from ggtool.backends.gpu.inputs import Array, InputArray, Inputs
from ggtool.backends.gpu.layouts import (
    ROW_PADDING,
    ActivationForm,
    ActivationRows,
    CacheRegions,
    StateRegions,
    StoredMatrix,
    cell_bytes,
    weight_layout,
)
from ggtool.backends.gpu.lowering.attention import MATRIX_UNIT_HEADS
from ggtool.backends.gpu.lowering.context import MAX_GRAPH_ROWS, Variants, width_bucket
from ggtool.backends.gpu.lowering.delta_net import record_bytes, state_bytes
from ggtool.backends.gpu.lowering.products import to_fragments
from ggtool.backends.gpu.panels import CUDA_DRAFTER_PANELS, GPU_PANELS
from ggtool.backends.gpu.program import GpuProgram, scratch_needs
from ggtool.backends.gpu.streaming import StreamedMatrices
from ggtool.backends.ops import INPUT_TYPES, Activations, Buffer, KvCache, KvShape, Matrix, Op, RecurrentState
from ggtool.backends.panels import panels_of
from ggtool.backends.repack_cache import RepackCache
from ggtool.formats.gguf_read import Gguf
from ggtool.formats.tensors import StoredTensor, TensorType
from ggtool.rounding import round_up
from ggtool.weights.architecture import DeltaNetShape

log = logging.getLogger(__name__)

MIN_TUNED_BYTES = 1 << 30  # of weights. A smaller model is bound by launches, which no variant changes
_LAYOUT_VERSION = 2  # see `layout_name`
# With two staging buffers a tail is copied during the attention before it, too. A longer tail keeps the bus busy
# for so long that this hides little, and the second buffer would push more positions off the card.
_MAX_TWICE_STAGED_BYTES = 256 << 20


class GpuBackend(Backend):
    """Runs programs on a CUDA or OpenCL device. `load` allocates everything, so nothing can run out later."""

    name: Api
    is_queued = True

    def __init__(self, api: Api, device: Device | None = None) -> None:
        super().__init__()
        self.name = api
        self.description = self.device_description = f"{api} ({device.info.name})" if device else api
        self.driver = device.info.driver if device else None
        self.programs: list[GpuProgram] = []
        self.variants = Variants()
        self.stopwatch = device.stopwatch if device else self.stopwatch
        self._device = device
        self._inputs = Inputs()
        self._stale: set[Inputs] = set()  # written since they were last uploaded
        self._unordered: list[StoredMatrix] = []  # that `load` has yet to put in fragments
        self._regions: list[Region] = []
        self._tiers: list[Tiers] = []
        self._scratch: dict[str, Region] = {}
        self._streamed: dict[GpuProgram, StreamedMatrices] = {}
        self._next_streamed = StreamedMatrices()  # for the next program that is compiled
        self._last_program: GpuProgram | None = None
        self._repacked = RepackCache(GPU_PANELS, CUDA_DRAFTER_PANELS)

    @property
    def device(self) -> Device:
        assert self._device is not None, "this back end only counts"
        return self._device

    @property
    def layout_name(self) -> str:
        return f"{self.name}-{_LAYOUT_VERSION}"

    @property
    def arithmetic(self) -> str:
        return f"{self.layout_name} {self.device.info.name} {self.device.info.driver}"

    def fast_head_size(self, head_size: int) -> int:
        return next((size for size in MATRIX_UNIT_HEADS if size >= head_size and self.name == "cuda"), head_size)

    def drafter_types(self, drafter: Gguf) -> Gguf:
        return CUDA_DRAFTER_PANELS.retyped(drafter) if self.name == "cuda" else drafter

    @property
    def largest_region_bytes(self) -> int:
        halves = (half for pair in self._tiers for half in (pair.fast, pair.slow))
        return max((region.n_bytes for region in (*self._regions, *halves)), default=0)

    def wait(self) -> None:
        self.device.wait()

    def is_busy(self) -> bool:
        return self.device.is_busy()

    def _counted(self, n_bytes: int, item: Item, multiple: int = ALIGNMENT) -> Region:
        region = Region(round_up(n_bytes, multiple), on_host=item in SLOW_ITEMS)
        self.ledger[item] += region.n_bytes
        return region

    def _region(self, n_bytes: int, item: Item) -> Region:
        self._regions.append(self._counted(max(1, n_bytes), item))
        return self._regions[-1]

    def _shared_region(self, name: str, n_bytes: int, item: Item) -> Region:
        """Return the one region for everything that asks by this name, as large as the largest."""
        if name not in self._scratch:
            self._scratch[name] = self._region(n_bytes, item)
        region = self._scratch[name]
        if (growth := round_up(n_bytes, ALIGNMENT) - region.n_bytes) > 0:
            assert region.address is None, "it is too late to grow"
            region.n_bytes += growth
            self.ledger[item] += growth
        return region

    def buffer(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32, item: Item = "scratch") -> Buffer:
        if (dtype := np.dtype(dtype)) not in INPUT_TYPES:
            return Buffer(shape, Array(self._region(math.prod(shape) * dtype.itemsize, item), 0, dtype))
        array = self._inputs.add(shape, dtype)
        self.ledger[item] += self._inputs.region.n_bytes - array.offset
        return Buffer(shape, array)

    def buffers_in(self, room: Room, shapes: Sequence[tuple[int, ...]]) -> list[Buffer]:
        *offsets, n_bytes = accumulate((round_up(4 * math.prod(shape), ALIGNMENT) for shape in shapes), initial=0)
        region, dtype = self._shared_region(room, n_bytes, "scratch"), np.dtype(np.float32)
        return [Buffer(shape, Array(region, offset, dtype)) for shape, offset in zip(shapes, offsets, strict=True)]

    def slow_buffer(self, shape: tuple[int, ...]) -> Buffer:
        return self.buffer(shape, item="slow_vision")

    def write(self, buffer: Buffer, rows: Sequence[Any] | NDArray[Any]) -> None:
        if isinstance(array := buffer.handle, InputArray):
            array.mirror[: len(rows)] = rows
            self._stale.add(array.inputs)
        elif len(rows):
            data = np.ascontiguousarray(rows, array.dtype)
            if len(data) > buffer.shape[0] or data.shape[1:] != buffer.shape[1:]:
                raise ValueError(f"rows of shape {data.shape} do not fit a buffer of shape {buffer.shape}")
            self.device.upload(array.region, array.offset, data.reshape(-1).view(np.uint8))

    def read(self, buffer: Buffer, n_rows: int) -> NDArray[Any]:
        if isinstance(array := buffer.handle, InputArray):
            return array.mirror[:n_rows].copy()
        data = np.empty((min(n_rows, buffer.shape[0]), *buffer.shape[1:]), array.dtype)
        if data.size:
            self.device.download(array.region, array.offset, np.frombuffer(data, np.uint8))
        return data

    def read_later(self, buffer: Buffer, n_rows: int) -> Callable[[], NDArray[Any]]:
        data = np.empty((n_rows, *buffer.shape[1:]), buffer.handle.dtype)
        await_bytes = self.device.download_later(buffer.handle.region, np.frombuffer(data, np.uint8))

        def collect() -> NDArray[Any]:
            await_bytes()
            return data

        return collect

    @cached_property
    def _repacker(self) -> _native.Executor:
        return _native.Executor(system.physical_cores(), "portable")

    def _matrix_storage(self, tensor: StoredTensor, item: Item) -> StoredMatrix:
        # Only products need fragments. Reordering a table would send all of it over the bus and back.
        layout = weight_layout(tensor.type, None if item == "slow_tables" else self.name)
        n_bytes = math.prod(GPU_PANELS.shape(tensor))
        matrix = StoredMatrix(self._region(n_bytes, item), layout, n_bytes)
        self._unordered += [matrix] * layout.in_fragments
        return matrix

    def table(self, tensor: StoredTensor, item: Item = "weights") -> Matrix:
        """Return a matrix in host memory. Kernels read its rows over the bus, so a queued token needs no wait."""
        return self.matrix(tensor, "slow_tables")

    def streamed_matrix(self, tensor: StoredTensor) -> Matrix:
        offset, n_bytes = self._next_streamed.n_bytes, math.prod(GPU_PANELS.shape(tensor))
        region = self._shared_region("small", offset + n_bytes, "scratch")
        storage = StoredMatrix(region, weight_layout(tensor.type, self.name), n_bytes, offset)
        self._next_streamed.matrices.append(storage)
        return self._read_into(tensor, storage)

    def _load_rows(self, tensor: StoredTensor, rows: range, storage: StoredMatrix) -> None:
        mapped, part = self._repacked.find(tensor), panels_of(rows)
        panels = GPU_PANELS.repack(self._repacker, tensor, rows) if mapped is None else mapped[part]
        self.device.upload(storage.region, storage.offset + part.start * panels.shape[1], panels.reshape(-1))

    def activation_form(self, weight_type: TensorType) -> ActivationForm:
        return weight_layout(weight_type, self.name).activation_form

    def activations(self, kind: TensorType, max_rows: int, n_columns: int, room: int | None = None) -> Activations:
        form, stride = self.activation_form(kind), round_up(n_columns, weight_layout(kind).unit_columns)

        def region(part: str, n_bytes: int) -> Region:
            if room is None or stride > n_columns:  # the padding of a row must stay zero
                return self._region(n_bytes, "scratch")
            return self._shared_region(f"activation {part} {room}", n_bytes, "scratch")

        n_values = round_up(max_rows, ROW_PADDING) * stride
        n_groups, terms = n_values // form.group_size if form.group_size else 0, None
        if form.in_fragments:
            values = region("values", n_values + 16 * n_groups)
        else:
            values = region("values", n_values * (1 if n_groups else 4))
            terms = region("terms", 8 * n_groups) if n_groups else None
        return Activations(n_columns, ActivationRows(max_rows, stride, form, values, terms))

    def kv_cache(self, shape: KvShape) -> KvCache:
        fast_bytes, slow_bytes = (
            shape.n_slots * n * cell_bytes(shape) for n in (shape.vram_cells, shape.n_cells - shape.vram_cells)
        )
        if not slow_bytes:
            return KvCache(shape, CacheRegions(self._region(fast_bytes, "kv"), None, None))
        is_cuda = self.name == "cuda"
        page = CUDA_PAGE_BYTES if is_cuda else ALIGNMENT
        fast, slow = self._counted(max(1, fast_bytes), "kv", page), self._counted(slow_bytes, "slow_kv", page)
        turn = len(self._tiers) % 2 if slow_bytes <= _MAX_TWICE_STAGED_BYTES else 0
        staging = self._shared_region(f"staged tail {turn}", slow_bytes, "kv") if is_cuda else None
        self._tiers.append(Tiers(fast, slow, fast_bytes, staging, shape.may_share_range))
        return KvCache(shape, CacheRegions(fast, slow, staging))

    def recurrent_state(self, shape: DeltaNetShape, n_slots: int, max_logged: int) -> RecurrentState:
        state = self._region(n_slots * state_bytes(shape), "recurrent")
        history = self._region(n_slots * (shape.conv_size - 1 + max_logged) * record_bytes(shape), "recurrent")
        return RecurrentState(shape, max_logged, StateRegions(n_slots, state, history))

    def row_extent(self, buffer: Buffer, row: int) -> Extent:
        n_bytes = math.prod(buffer.shape[1:]) * buffer.handle.dtype.itemsize
        return DeviceExtent(self.device, buffer.handle.region, row * n_bytes, n_bytes)

    def cache_extents(self, cache: KvCache, slot: int, positions: range) -> list[Extent]:
        shape, size = cache.shape, cell_bytes(cache.shape)
        extents: list[Extent] = []
        for is_fast, start, stop in tier_runs(positions.start, positions.stop, shape.vram_cells, shape.n_cells):
            region, n = (
                (cache.handle.fast, shape.vram_cells)
                if is_fast
                else (cache.handle.slow, shape.n_cells - shape.vram_cells)
            )
            extents.append(DeviceExtent(self.device, region, (slot * n + start) * size, (stop - start) * size))
        return extents

    def state_extents(self, state: RecurrentState, slot: int, n_logged: int) -> list[Extent]:
        shape, n_window, record = state.shape, state.shape.conv_size - 1, record_bytes(state.shape)
        n_bytes, history_start = state_bytes(shape), slot * (n_window + state.max_logged) * record
        return [
            DeviceExtent(self.device, state.handle.state, slot * n_bytes, n_bytes),
            DeviceExtent(self.device, state.handle.history, history_start, (n_window + n_logged) * record),
        ]

    def _play(self, program: GpuProgram) -> None:
        device = self.device
        while self._stale:
            inputs = self._stale.pop()
            device.upload(inputs.region, 0, inputs.mirror)
        if program in self._streamed and program is not self._last_program:  # any other may have used the room
            self._streamed[program].upload(device)
        self._last_program = program
        program.play(device)

    def compile(self, ops: Sequence[Op], /) -> Program:
        for op in ops:
            for name, n_bytes in scratch_needs(op, self.name).items():
                self._shared_region(name, n_bytes, "scratch")
        self.programs.append(program := GpuProgram(ops, self._scratch, self.variants))
        if (streamed := self._next_streamed).matrices:
            self._streamed[program], self._next_streamed = streamed, StreamedMatrices()
            self.ledger["slow_vision"] += streamed.n_bytes
            self._when_loading(lambda: streamed.keep_on_host(self.device))
        return partial(self._play, program)

    def reserve_graphs(self, max_rows: int) -> None:
        for program in self.programs:
            program.max_graph_rows = min(width_bucket(max_rows), MAX_GRAPH_ROWS)
        if self.name == "cuda":
            n_launches = sum(program.estimate_graph_launches(self.name) for program in self.programs)
            self.ledger["graphs"] = GRAPH_BYTES_PER_LAUNCH * n_launches

    def load(self) -> None:
        regions, tiers, inputs, unordered = self._regions, self._tiers, self._inputs, self._unordered
        self._regions, self._tiers, self._inputs, self._unordered = [], [], Inputs(), []
        # The inputs come last, since their size is no multiple of the alignment.
        self.device.allocate(regions + [inputs.region] * (inputs.region.n_bytes > 0), tiers)
        inputs.load()
        super().load()
        if unordered:
            self.device.run_once(list(map(to_fragments, unordered)))
        vars(self).pop("_repacker", None)  # ends its threads
        self._repacked = RepackCache(GPU_PANELS, CUDA_DRAFTER_PANELS)  # unmaps the files

    def forget_recordings(self) -> None:
        """Drop the graphs and launches that were made for other variants."""
        for program in self.programs:
            program.forget()

    def build_every_kernel(self) -> None:
        """Compile all that any batch can need, so that no request waits for that or meets a kernel too large."""
        sources = (launch.source for program in self.programs for launch in program.launches(self.device.info))
        self.device.build(list(dict.fromkeys(sources)))

    def _wrong(self, problem: object) -> FailedCheckError:
        return FailedCheckError(
            f"{self.description} computes wrongly: {problem}; update its driver, or use --backend cpu"
        )

    def check_kernels(self) -> None:
        """Compare the kernels with the reference, and free the check's memory before the model takes its own."""
        from ggtool.backends import check

        coverage = check.Coverage.of(op for program in self.programs for op in program.ops)
        try:
            self.build_every_kernel()
            errors = check.kernel_errors(GpuBackend(self.name, self.device), coverage)
        except DeviceError as error:
            raise FailedCheckError(str(error)) from None
        log.debug("%d kernel checks: the largest error is %.4f", len(errors), max(errors.values(), default=0))
        if problem := check.disagreement(errors):
            raise self._wrong(problem)
        self.device.release()

    def warm_up(self, typical_passes: Sequence[Pass]) -> None:
        """Choose among the kernels' variants by timing those passes, and record every graph."""
        if self.name == "cuda" and self.ledger["weights"] >= MIN_TUNED_BYTES:
            try:
                tuning.tune(self.variants, self.device.info, self.forget_recordings, typical_passes)
            except FailedCheckError as error:
                raise self._wrong(error) from None
        for program in self.programs:
            for key in program.graph_keys:
                program.graph(self.device, key)
