"""A step program on a GPU: one recording for each bucket of batch width and context depth."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

from ggtool.backends import ops
from ggtool.backends.gpu import attention, delta_net, products, rows
from ggtool.backends.gpu.context import Context, depth_bucket, width_bucket
from ggtool.backends.gpu.device import Device, DeviceError, DeviceInfo, Launch, Recording, Region, Step

MAX_RECORDINGS = 24
_LOWERINGS: dict[type, Callable[[Any, Context], Iterable[Step]]] = {
    ops.Embed: rows.embed,
    ops.Norm: rows.norm,
    ops.CopyRows: rows.copy_rows,
    ops.Prepare: rows.prepare,
    ops.MatMul: products.mat_mul,
    ops.SwiGlu: products.swi_glu,
    ops.StoreKv: attention.store_kv,
    ops.Attention: attention.attention,
    ops.BlockConv: rows.block_conv,
    ops.DeltaNet: delta_net.delta_net,
    ops.Choose: rows.choose,
}
_SCRATCH: dict[type, Callable[[Any], dict[Hashable, int]]] = {
    ops.Attention: attention.scratch,
    ops.DeltaNet: delta_net.scratch,
    ops.Choose: rows.choose_scratch,
}


def scratch_needs(op: ops.Op) -> dict[Hashable, int]:
    """Bytes that only matter while `op` runs, in the two regions that all ops share."""
    return _SCRATCH[type(op)](op) if type(op) in _SCRATCH else {}


class GpuProgram:
    def __init__(self, program: Sequence[ops.Op], scratch: dict[Hashable, Region], device: Device | None) -> None:
        self.ops = tuple(program)
        self._scratch = scratch
        self._device = device
        self._counts = list(dict.fromkeys(op.n_rows for op in self.ops))
        self._attention = next((op for op in self.ops if isinstance(op, ops.Attention)), None)
        self._recordings: dict[Hashable, Recording] = {}  # least recently used first

    def _lower(self, context: Context) -> Iterator[Step]:
        for op in self.ops:
            for step in _LOWERINGS[type(op)](op, context) if context.widths[op.n_rows] else ():
                if isinstance(step, Launch) and step.shared_bytes > context.device.shared_bytes:
                    raise DeviceError(
                        f"the kernel {step.kernel} needs {step.shared_bytes:,} bytes of shared memory for this model, "
                        f"and {context.device.name} has {context.device.shared_bytes:,}"
                    )
                yield step

    def launches(self, device: DeviceInfo) -> Iterator[Launch]:
        """A launch of every kernel that any batch can need."""
        for width in (1, 2, 4, 8, 16, 32, 64, 128):
            steps = self._lower(Context(device, dict.fromkeys(self._counts, width), {0: 1}, self._scratch))
            yield from (step for step in steps if isinstance(step, Launch))

    def _depths(self) -> dict[int, int]:
        if (op := self._attention) is None:
            return {}
        # Positions rise within a slot, so its last row is the one that stays.
        last = dict(
            zip(op.slots.handle.written[: op.n_rows.handle.written[0]], op.positions.handle.written, strict=False)
        )
        return {slot: depth_bucket(position + 1, op.cache) for slot, position in last.items()}

    def _context(self) -> Context:
        assert self._device is not None
        widths = {count: width_bucket(count.handle.written[0]) for count in self._counts}
        return Context(self._device.info, widths, self._depths(), self._scratch)

    def current_steps(self) -> list[Step]:
        """What the batch that was last written runs as."""
        return list(self._lower(self._context()))

    def __call__(self) -> None:
        assert self._device is not None
        context = self._context()
        key = (*context.widths.values(), *context.depths.items())
        recording = self._recordings.pop(key, None)
        if recording is None:
            if len(self._recordings) == MAX_RECORDINGS:
                self._recordings.pop(next(iter(self._recordings))).discard()
            recording = self._device.record(self.current_steps())
        self._recordings[key] = recording
        recording.play()
