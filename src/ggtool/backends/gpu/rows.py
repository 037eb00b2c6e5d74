"""Launches for the ops that treat each row alone."""

from collections.abc import Hashable, Iterator

from ggtool.backends import ops
from ggtool.backends.gpu.context import Context
from ggtool.backends.gpu.device import Launch, Region, Source
from ggtool.backends.gpu.layouts import region_of, weight_layout
from ggtool.rounding import ceil_div

_ROWS = Source(("rows.cl",))
_THREADS = 256


def _transform(rotation: ops.Rotation | None) -> tuple[Region | None, int, int]:
    """The signs, the block size, and the columns that one group takes."""
    return (
        (region_of(rotation.signs), rotation.block_size, max(1024, rotation.block_size))
        if rotation
        else (None, 0, 1024)
    )


def embed(op: ops.Embed, context: Context) -> Iterator[Launch]:
    n_columns, (signs, block_size, chunk) = op.out.shape[1], _transform(op.rotation)
    yield Launch(
        weight_layout(op.table.spec.type).source("embed.cl"),
        "embed",
        (ceil_div(n_columns, chunk), context.width(op.n_rows, op.out), 1),
        128,
        4 * chunk,
        (
            region_of(op.n_rows),
            region_of(op.tokens),
            op.table.handle,
            n_columns,
            signs,
            block_size,
            chunk,
            region_of(op.out),
        ),
    )


def _prepare(
    context: Context,
    op: ops.Prepare | ops.Norm,
    weight: ops.Buffer | None,
    rotation: ops.Rotation | None,
    output: tuple[int, Region | None, int, int, Region | None],
) -> Launch:
    n_columns, (signs, block_size, chunk) = op.x.shape[1], _transform(rotation)
    # Each group reads the whole row for the norm, while another may be writing its chunk.
    assert region_of(op.x) not in output, "a fused kernel's output must not alias its input"
    inputs = (region_of(op.n_rows), region_of(op.x), n_columns, region_of(weight), float(op.eps))
    return Launch(
        _ROWS,
        "prepare",
        (ceil_div(n_columns, chunk), context.width(op.n_rows, op.x), 1),
        _THREADS,
        4 * (chunk + chunk // 2 + _THREADS + 16),
        (*inputs, region_of(rotation.order if rotation else None), signs, block_size, chunk, *output),
    )


def prepare(op: ops.Prepare, context: Context) -> Iterator[Launch]:
    rows = op.out.handle
    yield _prepare(context, op, op.norm, op.rotation, (rows.group_size, rows.values, rows.stride, 0, rows.terms))


def norm(op: ops.Norm, context: Context) -> Iterator[Launch]:
    yield _prepare(context, op, op.weight, None, (0, region_of(op.out), op.out.shape[1], op.column, None))


def copy_rows(op: ops.CopyRows, context: Context) -> Iterator[Launch]:
    buffers = map(region_of, (op.source, op.source_rows, op.target, op.target_rows))
    yield Launch(
        _ROWS,
        "copy_rows",
        (context.width(op.n_rows), 1, 1),
        _THREADS,
        0,
        (region_of(op.n_rows), op.source.shape[1], *buffers, op.target.shape[1], op.column),
    )


def block_conv(op: ops.BlockConv, context: Context) -> Iterator[Launch]:
    buffers, n_columns = map(region_of, (op.n_rows, op.slots, op.x, op.base, op.extra, op.out)), op.x.shape[1]
    groups = (ceil_div(n_columns, _THREADS), context.width(op.n_rows, op.x), 1)
    yield Launch(
        _ROWS,
        "block_conv",
        groups,
        _THREADS,
        0,
        (*buffers, n_columns, op.n_taps, op.n_groups, op.side, int(op.accumulate)),
    )


def choose_scratch(op: ops.Choose) -> dict[Hashable, int]:
    n_logits = op.logits.shape[0] * op.logits.shape[1]
    return {"small": 4 * n_logits, "large": 8 * n_logits}


def choose(op: ops.Choose, context: Context) -> Iterator[Launch]:
    buffers = map(region_of, (op.settings, op.adjustments, op.choices, op.top, op.masks, op.proposed))
    sizes = (op.top.shape[1], op.proposed.shape[1])
    scratch = (context.scratch[name] for name in choose_scratch(op))
    yield Launch(
        Source(("choose.cl",)),
        "choose",
        (context.width(op.n_rows, op.logits), 1, 1),
        _THREADS,
        8 * (_THREADS + 17),
        (region_of(op.n_rows), region_of(op.logits), op.logits.shape[1], *buffers, *sizes, *scratch),
    )
