"""Launches for DeltaNet."""

from collections.abc import Hashable, Iterator

from ggtool.backends import ops
from ggtool.backends.gpu.context import Context
from ggtool.backends.gpu.device import Launch, Source
from ggtool.backends.gpu.layouts import region_of
from ggtool.rounding import ceil_div, round_up
from ggtool.weights.architecture import DeltaNetShape


def record_bytes(shape: DeltaNetShape) -> int:
    """One token's channels and gates."""
    return 4 * (shape.n_channels + 2 * shape.n_value_heads)


def scratch(op: ops.DeltaNet) -> dict[Hashable, int]:
    n_records = op.state.handle.n_slots * op.state.max_logged + op.qkv.shape[0]
    return {"small": n_records * record_bytes(op.state.shape)}


def delta_net(op: ops.DeltaNet, context: Context) -> Iterator[Launch]:
    shape, regions, max_logged = op.state.shape, op.state.handle, op.state.max_logged
    source, n_threads = Source(("delta_net.cl",), (("HEAD_SIZE", shape.head_size),)), round_up(shape.head_size, 32)
    common = (
        *map(region_of, (op.n_spans, op.spans, op.positions, op.qkv, op.alpha, op.beta)),
        *(regions.history, context.scratch["small"]),
        *(shape.n_key_heads, shape.n_value_heads, shape.conv_size, max_logged, regions.n_slots, float(op.eps)),
    )
    n_records = regions.n_slots * max_logged + context.width(op.n_rows, op.qkv)
    yield Launch(
        source,
        "delta_convolve",
        (shape.n_channels // shape.head_size, n_records, 1),
        n_threads,
        4 * (n_threads + 16),
        (*common, *map(region_of, (op.conv, op.a, op.dt_bias))),
    )
    n_history_groups = ceil_div(record_bytes(shape) // 4, n_threads)
    yield Launch(
        source,
        "delta_recur",
        (shape.n_value_heads + n_history_groups, min(regions.n_slots, context.width(op.n_rows)), 1),
        n_threads,
        4 * (2 * shape.head_size + n_threads + 16),
        (*common, regions.state, *map(region_of, (op.z, op.norm, op.out)), n_history_groups),
    )
