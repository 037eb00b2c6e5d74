"""Launches for attention. `kernels/attention.h` defines the splits, and the parts that they leave."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import lru_cache

from ggtool.backends import ops
from ggtool.backends.gpu.arguments import Floats, Ints, OutFloats, OutInts, Structure, View
from ggtool.backends.gpu.device import Api, DeviceInfo, Launch
from ggtool.backends.gpu.layouts import padded_head_size
from ggtool.backends.gpu.lowering.attention_memory import QUERY_BYTES, attention_memory
from ggtool.backends.gpu.lowering.context import Context
from ggtool.backends.gpu.lowering.kv_cache import Cache, cache_macros
from ggtool.formats.tensors import F32
from ggtool.rounding import ceil_div

_THREADS = 128
MATRIX_UNIT_HEADS = (64, 128, 256)
MAX_ROWS_TO_SPLIT = 128  # more rows fill the device by themselves
ROWS_OF_PARTS = 8  # scratch holds this many rows' parts at the greatest depth. More rows take turns
# Multiply-adds in one launch, on matrix units; others get an eighth. A display driver resets a device
# that is busy for about two seconds, and the slowest card with such units should need a quarter of that.
MAX_LAUNCH_WORK = 1 << 39


class Reach(IntEnum):
    """Which of a row's positions a launch reads."""

    ALL_POSITIONS = 0
    OLDER_POSITIONS = 1  # those before the recent ring's edge
    RECENT_POSITIONS = 2


@dataclass(frozen=True)
class AttentionArguments(Structure):
    n_rows: Ints
    positions: Ints
    lasts: Ints
    slots: Ints
    queries: Floats
    gates: Floats
    out: OutFloats
    parts: OutFloats
    counters: OutInts
    cache: Cache
    n_heads: int
    window: int
    n_parts: int  # for each query. With several, each group takes one split
    reach: Reach
    recent_parts: Floats = None  # this and the next are for the finish: what the ring's launch has left
    n_recent_parts: int = 0
    group_queries: int = 0
    first_row: int = 0  # this and the next bound the rows that the launch takes
    end_row: int = 0
    first_split: int = 0  # this and the next are the splits that each group takes
    n_splits: int = 1


@lru_cache(maxsize=64)
def _widening_splits(first_split: int, n_positions: int) -> Sequence[int]:
    widths: list[int] = []
    while n_positions > 0:
        widths.append(first_split << max(0, len(widths) // 32 - 1))
        n_positions -= widths[-1]
    return widths


@dataclass(frozen=True)
class _Family:
    """The attention kernel for a cache. The batch has no say in the choice, since the two kernels round differently."""

    shape: ops.KvShape
    on_matrix_units: bool

    @staticmethod
    def of(shape: ops.KvShape, api: Api) -> "_Family":
        is_supported = shape.head_size in MATRIX_UNIT_HEADS and F32 not in (shape.key_type, shape.value_type)
        return _Family(shape, api == "cuda" and is_supported)

    @property
    def first_split(self) -> int:
        return 64 if self.on_matrix_units else 128

    @property
    def n_slices(self) -> int:
        return 4 if self.on_matrix_units else 1

    @property
    def macros(self) -> dict[str, int]:
        own = {"FIRST_SPLIT": self.first_split, "PART_SLICES": self.n_slices, "WHOLE_PEAKS": int(self.on_matrix_units)}
        return cache_macros(self.shape) | own

    def split_widths(self, n_positions: int) -> Sequence[int]:
        """Return the widths of the most splits that the rows of one group can see."""
        if window := self.shape.window:
            # A group spans up to 64 rows, each may see 64 ahead, and both ends may cut a split.
            return [2 * self.first_split] * (min(n_positions, window + 128) // (2 * self.first_split) + 2)
        return _widening_splits(self.first_split, n_positions)

    @property
    def part_bytes(self) -> int:
        return 4 * (4 * self.n_slices + padded_head_size(self.shape))

    def max_parts(self, max_rows: int) -> int:
        """Return how many parts the scratch holds for each query head, beside those of a recent ring."""
        return max(max_rows, min(max_rows, ROWS_OF_PARTS) * len(self.split_widths(self.shape.n_positions)))


def scratch(op: ops.Attention, api: Api) -> dict[str, int]:
    family, (max_rows, n_columns) = _Family.of(op.cache.shape, api), op.queries.shape
    n_heads, n_parts = n_columns // family.shape.head_size, family.max_parts(max_rows)
    if op.recent:  # its parts follow the others. In a wide batch a row has one of each
        n_parts = max(n_parts + MAX_ROWS_TO_SPLIT, 2 * max_rows)
    return {"large": n_parts * n_heads * family.part_bytes, "counters": 4 * max_rows * n_heads}


def _kernels(family: _Family, n_queries: int, device: DeviceInfo, arguments: Structure) -> tuple[int, Launch, Launch]:
    """Return the most queries that a group holds, the kernel, and the one that finishes, with no grid yet."""
    shape, macros, headers, groups = family.shape, family.macros, ("kv_cache.h", "attention.h"), (0, 0, 0)
    if family.on_matrix_units:
        memory, files = attention_memory(shape, n_queries, device), (*headers, "cuda/kv_decode.h", "cuda/attention.cu")
        attend = Launch(files, macros | memory.macros, "attention", groups, _THREADS, memory.n_bytes, arguments)
        finish = Launch((*headers, "cuda/attention_finish.cu"), macros, "attention_finish", groups, 32, 0, arguments)
        return 8 * memory.n_tiles, attend, finish
    size = padded_head_size(shape)
    n_held = 8 if n_queries <= 8 or size > 256 else 16
    macros, n_bytes = macros | {"QUERIES": n_held}, n_held * (4 * (size + _THREADS + 1 + 3) + QUERY_BYTES)
    attend = Launch((*headers, "attention.cl"), macros, "attention", groups, _THREADS, n_bytes, arguments)
    return n_held, attend, replace(attend, kernel="attention_finish", shared_bytes=4 * size)


def _short_runs(widths: Sequence[int], max_positions: int) -> Iterator[range]:
    """Yield the splits in runs of at most that many positions, or of one split."""
    start = n_positions = 0
    for split, width in enumerate(widths):
        if n_positions and n_positions + width > max_positions:
            yield range(start, split)
            start, n_positions = split, 0
        n_positions += width
    yield range(start, len(widths))


def count_launches(op: ops.Attention, api: Api, width: int) -> int:
    """Return how many launches a narrow batch takes when it is launched for the greatest depth."""
    family = _Family.of(op.cache.shape, api)
    turn_rows = family.max_parts(op.queries.shape[0]) // len(family.split_widths(family.shape.n_positions))
    return 2 * ceil_div(width, turn_rows) + bool(op.recent)


def _arguments(op: ops.Attention, cache: ops.KvCache, context: Context, n_parts: int) -> AttentionArguments:
    older = Reach.OLDER_POSITIONS if op.recent else Reach.ALL_POSITIONS
    return AttentionArguments.from_op(
        op,
        lasts=op.lasts or op.positions,
        parts=context.scratch["large"],
        counters=context.scratch["counters"],
        cache=Cache.of(cache, cache.handle.staging or cache.handle.slow),
        n_heads=op.queries.shape[1] // cache.shape.head_size,
        window=cache.shape.window,
        n_parts=n_parts,
        reach=Reach.RECENT_POSITIONS if cache is op.recent else older,
    )


def _turn(
    family: _Family, context: Context, arguments: AttentionArguments, rows: range, runs: Sequence[range], max_rows: int
) -> tuple[list[Launch], Launch]:
    """Return a launch on those rows for each run of splits, and the one that finishes. No turn has over `max_rows`."""
    n_sharing = arguments.n_heads // family.shape.n_heads
    # A group takes its sequences one after another, so it is sized for one, and takes whole rows if it can.
    sequence_rows = min(max_rows, context.batch.sequence_rows)
    n_held, attend, finish = _kernels(family, sequence_rows * n_sharing, context.device, arguments)
    group_queries = n_held // n_sharing * n_sharing or n_held
    turn = replace(arguments, group_queries=group_queries, first_row=rows.start, end_row=rows.stop)
    attend = replace(
        attend, groups=(ceil_div(len(rows) * n_sharing, group_queries), family.shape.n_heads, turn.n_parts)
    )
    return (
        [replace(attend, arguments=replace(turn, first_split=run.start, n_splits=len(run))) for run in runs],
        replace(finish, groups=(turn.n_heads, len(rows), family.n_slices), arguments=turn),
    )


def _attend_recent(op: ops.Attention, ring: ops.KvCache, context: Context, parts: View) -> tuple[Launch, int]:
    """Return the one launch that reads the ring for every row, and how many parts it leaves for each query."""
    family, width = _Family.of(ring.shape, context.device.api), context.width(op.n_rows, op.queries)
    n_splits = len(family.split_widths(context.batch.depth))
    n_parts = n_splits if width * n_splits <= MAX_ROWS_TO_SPLIT else 1
    arguments = replace(_arguments(op, ring, context, n_parts), parts=parts)
    (launch,), _ = _turn(family, context, arguments, range(width), [range(n_splits // n_parts)], width)
    return launch, n_parts


def attention(op: ops.Attention, context: Context) -> Iterator[Launch]:
    family, width = _Family.of(op.cache.shape, context.device.api), context.width(op.n_rows, op.queries)
    splits = family.split_widths(context.batch.depth)
    n_parts = len(splits) if width <= MAX_ROWS_TO_SPLIT else 1
    turn_rows = min(width, family.max_parts(op.queries.shape[0]) // n_parts)
    max_work = MAX_LAUNCH_WORK if family.on_matrix_units else MAX_LAUNCH_WORK // 8
    runs = [range(1)] if n_parts > 1 else list(_short_runs(splits, max_work // (2 * width * op.queries.shape[1])))
    arguments = _arguments(op, op.cache, context, n_parts)
    if op.recent:
        recent_parts = View(context.scratch["large"], turn_rows * n_parts * arguments.n_heads * family.part_bytes)
        launch, n_recent_parts = _attend_recent(op, op.recent, context, recent_parts)
        arguments = replace(arguments, recent_parts=recent_parts, n_recent_parts=n_recent_parts)
        yield launch

    for first_row in range(0, width, turn_rows):
        launches, finish = _turn(family, context, arguments, range(width)[first_row:][:turn_rows], runs, turn_rows)
        yield from (*launches, finish)
