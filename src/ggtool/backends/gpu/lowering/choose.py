"""Launches for token choice."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from ggtool.backends import ops
from ggtool.backends.gpu.arguments import Floats, Ints, Memory, OutFloats, OutWords, Structure, Words
from ggtool.backends.gpu.device import Launch
from ggtool.backends.gpu.lowering.context import Context
from ggtool.rounding import ceil_div

_SLICE_BYTES = 24
_SURVEY_THREADS = 64
_THREADS = 256
_WORKSPACE_BYTES = 8 * (4 * _THREADS + 21)  # see `kernels/candidates.h`
SLICE_TOKENS = 2 * _THREADS  # as `gather` reads them


@dataclass(frozen=True)
class ChooseArguments(Structure):
    n_rows: Ints
    logits: Floats
    settings: Annotated[Memory, "const ChoiceSettings"]
    adjustments: Annotated[Memory, "const Adjustment"]
    choices: Annotated[Memory, "Choice"]
    top: Annotated[Memory, "Candidate"]
    masks: Words
    proposed: Annotated[Memory, "const Proposed"]
    first_choice: Ints
    slices: OutWords
    adjusted: OutFloats
    keys: Annotated[Memory, "u64"]
    n_vocab: int
    max_top: int
    max_proposed: int


def scratch(op: ops.Choose) -> dict[str, int]:
    n_rows, n_vocab = op.logits.shape
    n_slices = n_rows * ceil_div(n_vocab, SLICE_TOKENS)
    return {"small": 4 * n_rows * n_vocab, "large": 8 * n_rows * n_vocab, "slices": _SLICE_BYTES * n_slices}


def choose(op: ops.Choose, context: Context) -> Iterator[Launch]:
    width, n_slices = context.width(op.n_rows, op.logits), ceil_div(op.logits.shape[1], SLICE_TOKENS)
    arguments = ChooseArguments.from_op(
        op,
        slices=context.scratch["slices"],
        adjusted=context.scratch["small"],
        keys=context.scratch["large"],
        n_vocab=op.logits.shape[1],
        max_top=op.top.shape[1],
        max_proposed=op.proposed.shape[1],
    )
    files, macros = ("sampling.h", "candidates.h", "choose.cl"), {"SLICE_TOKENS": SLICE_TOKENS}
    survey_bytes = 8 * (_SURVEY_THREADS + 16) + 4 * SLICE_TOKENS
    yield Launch(files, macros, "survey", (n_slices, width, 1), _SURVEY_THREADS, survey_bytes, arguments)
    choose_bytes = _WORKSPACE_BYTES + max(4 * n_slices, 8 * op.top.shape[1])
    yield Launch(files, macros, "choose", (width, 1, 1), _THREADS, choose_bytes, arguments)
