"""Launches for DFlash's walk along a block's candidates."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated

from ggtool.backends import ops
from ggtool.backends.gpu.arguments import Floats, Ints, Memory, OutFloats, Structure, Words
from ggtool.backends.gpu.device import Launch
from ggtool.backends.gpu.lowering.context import Context

_THREADS = 256


@dataclass(frozen=True)
class WalkArguments(Structure):
    n_rows: Ints
    n_spans: Ints
    spans: Annotated[Memory, "const Span"]
    tokens: Ints
    top: Annotated[Memory, "const Candidate"]
    vocabulary: Ints
    settings: Annotated[Memory, "const ChoiceSettings"]
    adjustments: Annotated[Memory, "const Adjustment"]
    choices: Annotated[Memory, "Choice"]
    first_choice: Ints
    proposed: Annotated[Memory, "Proposed"]
    n_candidates: int
    hidden: Floats = None
    table: Words = None  # the one that this launch reads
    factors: OutFloats = None
    rank: int = 0


def scratch(op: ops.Walk) -> dict[str, int]:
    n_rows, n_candidates = op.top.shape
    return {"factors": 4 * n_rows * n_candidates * op.selector.hidden.shape[1]} if op.selector else {}


def walk(op: ops.Walk, context: Context) -> Iterator[Launch]:
    width, k = context.width(op.n_rows, op.top), op.top.shape[1]
    groups, shared_bytes = (min(width, op.spans.shape[0]), 1, 1), 32 * k + 4 * _THREADS
    arguments = WalkArguments.from_op(op, n_candidates=k)
    if op.selector is None:
        yield Launch(("sampling.h", "walk.cl"), {}, "walk", groups, _THREADS, shared_bytes, arguments)
        return
    hidden, files = op.selector.hidden, ("weights.h", "sampling.h", "walk.cl")
    arguments = replace(arguments, hidden=hidden, factors=context.scratch["factors"], rank=hidden.shape[1])
    for kernel, table, grid, n_bytes in (
        ("weigh_successors", op.selector.successors.handle, (k, width, 1), 0),
        ("walk", op.selector.predecessors.handle, groups, shared_bytes),
    ):
        yield Launch(
            files, table.layout.macros, kernel, grid, _THREADS, n_bytes, replace(arguments, table=table.region)
        )
