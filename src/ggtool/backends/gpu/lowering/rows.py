"""Launches for the ops that look up, copy, convolve or map rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from ggtool.backends import ops
from ggtool.backends.gpu.arguments import Floats, Ints, Memory, OutFloats, Structure, Words
from ggtool.backends.gpu.device import Launch
from ggtool.backends.gpu.lowering.context import Context
from ggtool.backends.gpu.lowering.prepare import chunk_of
from ggtool.rounding import ceil_div

_THREADS = 256


@dataclass(frozen=True)
class EmbedArguments(Structure):
    n_rows: Ints
    tokens: Ints
    choices: Annotated[Memory, "const Choice"]
    table: Words
    signs: Floats
    out: OutFloats
    n_columns: int
    block_size: int
    chunk: int


def embed(op: ops.Embed, context: Context) -> Iterator[Launch]:
    n_columns, chunk, table, rotation = op.out.shape[1], chunk_of(op.rotation), op.table.handle, op.rotation
    arguments = EmbedArguments.from_op(
        op,
        table=table.region,
        signs=rotation.signs if rotation else None,
        n_columns=n_columns,
        block_size=rotation.block_size if rotation else 0,
        chunk=chunk,
    )
    groups = (ceil_div(n_columns, chunk), context.width(op.n_rows, op.out), 1)
    yield Launch(("weights.h", "embed.cl"), table.layout.macros, "embed", groups, _THREADS, 4 * chunk, arguments)


@dataclass(frozen=True)
class CopyArguments(Structure):
    n_rows: Ints
    source: Floats
    source_rows: Ints
    target: OutFloats
    target_rows: Ints
    n_columns: int
    target_stride: int
    column: int


def copy_rows(op: ops.CopyRows, context: Context) -> Iterator[Launch]:
    arguments = CopyArguments.from_op(op, n_columns=op.source.shape[1], target_stride=op.target.shape[1])
    groups = (ceil_div(op.source.shape[1], _THREADS), context.width(op.n_rows), 1)
    yield Launch(("copy_rows.cl",), {}, "copy_rows", groups, _THREADS, 0, arguments)


@dataclass(frozen=True)
class BlockConvArguments(Structure):
    n_rows: Ints
    slots: Ints
    x: Floats
    base: Floats
    extra: Floats
    out: OutFloats
    n_columns: int
    n_taps: int
    n_groups: int
    side: int
    accumulate: bool


def block_conv(op: ops.BlockConv, context: Context) -> Iterator[Launch]:
    arguments = BlockConvArguments.from_op(op, n_columns=op.x.shape[1])
    groups = (ceil_div(op.x.shape[1], _THREADS), context.width(op.n_rows, op.x), 1)
    yield Launch(("block_conv.cl",), {}, "block_conv", groups, _THREADS, 0, arguments)


@dataclass(frozen=True)
class MapArguments(Structure):
    n_rows: Ints
    x: Floats
    out: OutFloats
    n_columns: int  # of `out`
    x_stride: int
    weight: Floats = None
    bias: Floats = None
    eps: float = 0
    columns: Ints = None
    scale: float = 1


def map_rows(op: ops.LayerNorm | ops.Gelu | ops.PickColumns, context: Context) -> Iterator[Launch]:
    kernel = {ops.LayerNorm: "layer_norm", ops.Gelu: "gelu", ops.PickColumns: "pick_columns"}[type(op)]
    out = op.x if isinstance(op, ops.Gelu) else op.out
    arguments = MapArguments.from_op(op, out=out, n_columns=out.shape[1], x_stride=op.x.shape[1])
    groups = (context.width(op.n_rows, out), 1, 1)
    yield Launch(("map_rows.cl",), {}, kernel, groups, _THREADS, 4 * (_THREADS + 16), arguments)
