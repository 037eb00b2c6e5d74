"""Runs a step program on a GPU: a narrow batch as a graph that was recorded ahead, and any other launch by launch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ggtool.backends import ops
from ggtool.backends.gpu.arguments import Region
from ggtool.backends.gpu.device import Api, Device, DeviceError, DeviceInfo, Launch, Recording, Step
from ggtool.backends.gpu.lowering import attention, choose, delta_net, fusion, kv_cache, prepare, products, rows, walk
from ggtool.backends.gpu.lowering.context import BatchShape, Context, Variants, width_bucket
from ggtool.backends.gpu.lowering.staging import with_staging
from ggtool.rounding import ceil_div

_MAX_BOUND_WIDTHS = 16  # that a segment keeps its launches for
_LOWERINGS: dict[type, Callable[[Any, Context], Iterable[Launch]]] = {
    ops.Embed: rows.embed,
    ops.Norm: prepare.norm,
    ops.LayerNorm: rows.map_rows,
    ops.Gelu: rows.map_rows,
    ops.PickColumns: rows.map_rows,
    ops.CopyRows: rows.copy_rows,
    fusion.Preparation: prepare.prepare,
    ops.MatMul: products.mat_mul,
    ops.SwiGlu: products.swi_glu,
    ops.StoreKv: kv_cache.store_kv,
    ops.Attention: attention.attention,
    ops.FullAttention: attention.attention,
    ops.BlockConv: rows.block_conv,
    ops.DeltaNet: delta_net.delta_net,
    fusion.Recurrence: delta_net.recurrence,
    ops.Choose: choose.choose,
    ops.Walk: walk.walk,
}

GraphKey = tuple[int, int]  # the rows of a batch, and of each sequence in it


def scratch_needs(op: ops.Op, api: Api) -> dict[str, int]:
    """Return the bytes that the op needs of each scratch region that `Context` describes."""
    match op:
        case ops.Attention():
            return attention.scratch(op, api)
        case ops.DeltaNet():
            return delta_net.scratch(op)
        case ops.Choose():
            return choose.scratch(op)
        case ops.Walk():
            return walk.scratch(op)
    return {}


def _graph_key(n_rows: int, n_sequences: int) -> GraphKey:
    """Return the key of a batch's graph. Attention has a kernel each for sequences of one row, a few and many."""
    width, n_each = width_bucket(n_rows), ceil_div(n_rows, n_sequences)
    return width, 1 if n_each == 1 else min(width, 4) if n_each <= 4 else width


@dataclass(eq=False)
class _Segment:
    """Consecutive ops that touch no KV cache, so that their launches depend only on the batch's widths."""

    nodes: list[fusion.Node]
    bound: dict[tuple[int, ...], Callable[[], object]] = field(default_factory=dict)  # oldest first


class GpuProgram:
    """A step program on a GPU. Its graphs are sized for the greatest depth, and groups with no work end at once.

    A pass that is wider, or that stages the slow tier, takes the card longer than the host needs to launch it.
    """

    def __init__(self, program: Sequence[ops.Op], scratch: dict[str, Region], variants: Variants) -> None:
        self.ops = tuple(program)
        self.max_graph_rows = 0
        self._scratch, self._variants = scratch, variants
        self._counts = list(dict.fromkeys(op.n_rows for op in self.ops))
        self._attentions = [op for op in self.ops if isinstance(op, ops.Attention)]
        shapes = [op.cache.shape for op in self._attentions]
        self._max_depth = max((shape.n_positions for shape in shapes), default=0)
        self._n_slots = max((shape.n_slots for shape in shapes), default=1)
        staged = (op.cache.shape.vram_cells for op in self._attentions if op.cache.handle.staging)
        self._max_graph_depth = min(staged, default=self._max_depth)
        self._graphs: dict[GraphKey, Recording] = {}

    @cached_property
    def _parts(self) -> list[_Segment | fusion.Node]:
        parts: list[_Segment | fusion.Node] = []
        for node in fusion.fuse(self.ops):
            if isinstance(node, ops.StoreKv | ops.Attention):
                parts.append(node)
            elif parts and isinstance(parts[-1], _Segment):
                parts[-1].nodes.append(node)
            else:
                parts.append(_Segment([node]))
        return parts

    @property
    def graph_keys(self) -> list[GraphKey]:
        sizes = range(1, self.max_graph_rows + 1)
        return sorted({_graph_key(n_rows, n) for n_rows in sizes for n in sizes[: min(n_rows, self._n_slots)]})

    def estimate_graph_launches(self, api: Api) -> int:
        """Return about how many launches all its graphs hold. Lowering them would be too slow for the memory plan."""
        widths = [width for width, _ in self.graph_keys]
        n_attending = sum(attention.count_launches(op, api, width) for op in self._attentions for width in widths)
        return len(widths) * len(self.ops) + n_attending

    def _lower(self, part: _Segment | fusion.Node | Step, context: Context) -> Iterator[Step]:
        if isinstance(part, Step):
            yield part
            return
        for node in part.nodes if isinstance(part, _Segment) else [part]:
            for launch in _LOWERINGS[type(node)](node, context) if context.width(node.n_rows) else ():
                if launch.shared_bytes > context.device.shared_bytes:
                    raise DeviceError(
                        f"the kernel {launch.kernel} needs {launch.shared_bytes:,} bytes of shared memory for this "
                        f"model, and {context.device.name} has {context.device.shared_bytes:,}"
                    )
                yield launch

    def _steps(self, device: DeviceInfo, shape: BatchShape, variants: Variants) -> list[Step]:
        context = Context(device, shape, self._scratch, variants)
        return [step for part in with_staging(self._parts, shape.lengths) for step in self._lower(part, context)]

    def _graph_shape(self, width: int, sequence_rows: int) -> BatchShape:
        return BatchShape(dict.fromkeys(self._counts, width), sequence_rows, self._max_depth, {})

    def steps_at(self, device: DeviceInfo, width: int, depth: int = 1, option: int = 0) -> list[Step]:
        """Return the steps for one sequence, with every count at `width`, and that option of every variant."""
        shape = BatchShape(dict.fromkeys(self._counts, width), width, depth, {0: depth})
        return self._steps(device, shape, Variants(option))

    def launches(self, device: DeviceInfo) -> Iterator[Launch]:
        """Yield a launch of every kernel that any batch can need."""
        # The second options of variants add no kernel at other widths, and the later ones none at all.
        for width, option in (*((1 << i, 0) for i in range(8)), (32, 1), (128, 1)):
            yield from (step for step in self.steps_at(device, width, option=option) if isinstance(step, Launch))

    def _written_batch(self) -> GraphKey | BatchShape:
        """Return the graph that runs the batch that was last written, or its exact shape if none does."""
        counts, lengths = [count.handle.mirror.item(0) for count in self._counts], {}
        if self._attentions:
            op = self._attentions[0]
            n_rows = op.n_rows.handle.mirror.item(0)
            # Positions rise within a slot, so its last row is the one that stays.
            last_rows = {slot: row for row, slot in enumerate(op.slots.handle.mirror[:n_rows].tolist())}
            lasts = (op.lasts or op.positions).handle.mirror
            lengths = {slot: lasts.item(row) + 1 for slot, row in last_rows.items()}
        n_rows, depth = max(counts), max(lengths.values(), default=0)
        key = _graph_key(n_rows, len(lengths) or 1)
        if 0 < n_rows <= self.max_graph_rows and depth <= self._max_graph_depth:
            return key
        return BatchShape(dict(zip(self._counts, map(width_bucket, counts), strict=True)), key[1], depth, lengths)

    def current_steps(self, device: DeviceInfo) -> list[Step]:
        """Return the steps that the batch that was last written runs as."""
        batch = self._written_batch()
        return self._steps(
            device, batch if isinstance(batch, BatchShape) else self._graph_shape(*batch), self._variants
        )

    def graph(self, device: Device, key: GraphKey) -> Recording:
        if key not in self._graphs:
            self._graphs[key] = device.record(self._steps(device.info, self._graph_shape(*key), self._variants))
        return self._graphs[key]

    def _launch(self, device: Device, shape: BatchShape) -> None:
        """Run a batch launch by launch. Each part goes out once lowered, so the card works while the host goes on."""
        context, widths = Context(device.info, shape, self._scratch, self._variants), tuple(shape.widths.values())
        for part in with_staging(self._parts, shape.lengths):
            kept = part.bound if isinstance(part, _Segment) else {}
            if widths not in kept:
                if len(kept) == _MAX_BOUND_WIDTHS:
                    del kept[next(iter(kept))]
                kept[widths] = device.bind(list(self._lower(part, context)))
            kept[widths]()

    def play(self, device: Device) -> None:
        if isinstance(batch := self._written_batch(), BatchShape):
            self._launch(device, batch)
        else:
            self.graph(device, batch).play()

    def forget(self) -> None:
        """Drop every graph and bound launch."""
        vars(self).pop("_parts", None)
        while self._graphs:
            self._graphs.popitem()[1].discard()
