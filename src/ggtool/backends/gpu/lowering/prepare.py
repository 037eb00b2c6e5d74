"""Launches that turn rows of floats into activations. `kernels/prepare.h` describes their forms."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ggtool.backends import ops
from ggtool.backends.gpu.arguments import Floats, Ints, OutWords, Structure, Words
from ggtool.backends.gpu.device import Launch
from ggtool.backends.gpu.lowering.context import Context
from ggtool.backends.gpu.lowering.delta_net import HeadNorm, head_norm
from ggtool.backends.gpu.lowering.fusion import Preparation
from ggtool.backends.gpu.lowering.products import MAX_NARROW_ROWS, NO_PROJECTION, Projection, projection
from ggtool.rounding import ceil_div, round_up

_THREADS = 256
_GATE_ROWS = 4
_AHEAD_BYTES = 64 << 10  # that one group prefetches
_AHEAD_MIB = (1, 0, 4, 16)  # the smallest L2 of these cards holds the first


@dataclass(frozen=True)
class Activations(Structure):
    values: OutWords
    terms: OutWords
    stride: int
    column: int = 0  # where floats start
    group_size: int = 0
    in_fragments: bool = False
    zero: int = 0


@dataclass(frozen=True)
class PrepareArguments(Structure):
    n_rows: Ints
    x: Floats
    n_columns: int
    norm: Floats
    eps: float
    order: Ints
    signs: Floats
    block_size: int
    chunk: int
    out: Activations
    n_row_groups: int
    heads: HeadNorm = HeadNorm(None, 0, 0)  # noqa: RUF009
    n_gate_groups: int = 0
    first_gate: Projection = NO_PROJECTION
    second_gate: Projection = NO_PROJECTION
    ahead: Words = None


def chunk_of(rotation: ops.Rotation | None) -> int:
    """Return the number of columns that one group takes."""
    return max(1024, rotation.block_size if rotation else 0)


def _launch(
    context: Context,
    op: ops.Prepare | ops.Norm,
    norm: ops.Buffer | None,
    rotation: ops.Rotation | None,
    out: Activations,
) -> tuple[Launch, PrepareArguments]:
    n_columns, chunk, block_size = op.x.shape[1], chunk_of(rotation), rotation.block_size if rotation else 0
    n_groups = ceil_div(n_columns, chunk) * context.width(op.n_rows, op.x)
    arguments = PrepareArguments.from_op(
        op,
        n_columns=n_columns,
        norm=norm,
        order=rotation.order if rotation else None,
        signs=rotation.signs if rotation else None,
        block_size=block_size,
        chunk=chunk,
        out=out,
        n_row_groups=n_groups,
    )
    is_in_quads = all(size % 4 == 0 for size in (n_columns, block_size, out.stride, out.column))
    if context.device.api == "cuda" and is_in_quads and chunk == 4 * _THREADS:
        file, n_floats = "cuda/prepare.cu", chunk + _THREADS // 32
    else:
        file, n_floats = "prepare.cl", chunk + chunk // 2 + _THREADS + 16
    return Launch(("prepare.h", file), {}, "prepare", (n_groups, 1, 1), _THREADS, 4 * n_floats, arguments), arguments


def norm(op: ops.Norm, context: Context) -> Iterator[Launch]:
    # Each group reads the whole row for the norm, while another may be writing its chunk.
    assert op.x is not op.out, "a norm's output must not be its input"
    yield _launch(context, op, op.weight, None, Activations(op.out, None, op.out.shape[1], op.column))[0]


def prepare(node: Preparation, context: Context) -> Iterator[Launch]:
    op, rows, device = node.op, node.op.out.handle, context.device
    form, width = rows.form, context.width(op.n_rows, op.x)
    out = Activations(rows.values, rows.terms, rows.stride, 0, form.group_size, form.in_fragments, form.zero)
    launch, arguments = _launch(context, op, op.norm, op.rotation, out)
    files, macros, shared_bytes, n_ahead_groups = launch.files, dict[str, int](), launch.shared_bytes, 0

    if node.unfinished:
        files, macros = ("head_norm.h", *files), {"HEAD_SIZE": node.unfinished.state.shape.head_size}
        arguments = replace(arguments, heads=head_norm(node.unfinished, context))
    if node.gates:
        first, second = (projection(*gate) for gate in node.gates)
        # A narrow batch needs many groups. A wide one has them, and would read its rows again for each.
        n_outputs = 2 if device.api != "cuda" else 1 if width <= MAX_NARROW_ROWS else 8
        n_stored = round_up(first.n_outputs, 16) + round_up(second.n_outputs, 16)
        n_groups = n_stored // n_outputs * ceil_div(width, _GATE_ROWS)
        arguments = replace(arguments, n_gate_groups=n_groups, first_gate=first, second_gate=second)
        files = ("weights.h", *files)
        macros |= node.gates[0][0].matrix.handle.layout.macros | {"GATE_OUTPUTS": n_outputs}
        n_partials = _THREADS // 32 if device.api == "cuda" else _THREADS
        shared_bytes = max(shared_bytes, 4 * _GATE_ROWS * (n_outputs + 1) * n_partials)
    if node.next_matrix and files[-1].endswith(".cu") and not device.overlaps_launches and width <= MAX_NARROW_ROWS:
        weights = node.next_matrix.handle
        n_ahead_groups = min(context.variants.pick("MiB prefetched", _AHEAD_MIB) << 20, weights.n_bytes) // _AHEAD_BYTES
        arguments = replace(arguments, ahead=weights.start)
    n_groups = arguments.n_row_groups + arguments.n_gate_groups + n_ahead_groups
    yield Launch(files, macros, launch.kernel, (n_groups, 1, 1), _THREADS, shared_bytes, arguments)
