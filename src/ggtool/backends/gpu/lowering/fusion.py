"""Neighbouring ops that share launches. A program fuses in one way at every width, so its bits are the same."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ggtool.backends import ops
from ggtool.backends.gpu.layouts import weight_layout

_MAX_GATE_OUTPUTS = 128  # a matrix with more has panels enough for a launch of its own
_WHOLE_OUTPUTS = {ops.Prepare: "out", ops.DeltaNet: "out", ops.StoreKv: "queries", ops.Attention: "out"}


@dataclass(frozen=True)
class Recurrence:
    """DeltaNet, up to the last step of its norm."""

    op: ops.DeltaNet

    @property
    def n_rows(self) -> ops.Buffer:
        return self.op.n_rows


@dataclass(frozen=True)
class Preparation:
    """A `Prepare` op, with the neighbouring work that is fused into its launch."""

    op: ops.Prepare
    unfinished: ops.DeltaNet | None = None  # its input comes from this, as a `Recurrence` leaves it
    gates: tuple[tuple[ops.Product, ops.Buffer], ...] = ()  # two products with the normed input, and their outputs
    next_matrix: ops.Matrix | None = None

    @property
    def n_rows(self) -> ops.Buffer:
        return self.op.n_rows


Node = ops.Op | Recurrence | Preparation


def _products(op: ops.Op) -> tuple[ops.Product, ...]:
    return op.products if isinstance(op, ops.MatMul) else (op.gate, op.up) if isinstance(op, ops.SwiGlu) else ()


def _is_dead(value: ops.Buffer | ops.Activations, later: Sequence[ops.Op]) -> bool:
    """Whether the first of those ops to touch it, if any does, replaces it."""
    for op in later:
        if roles := [role for role, operand in vars(op).items() if operand is value]:
            return roles == [_WHOLE_OUTPUTS.get(type(op))]
        if any(product.x is value for product in _products(op)):
            return False
    return True


def _is_gate(product: ops.Product) -> bool:
    spec = product.matrix.spec
    is_float = bool(weight_layout(spec.type).float_bits)
    return is_float and spec.n_rows <= _MAX_GATE_OUTPUTS and spec.n_columns % 4 == 0 and product.bias is None


def _with_gates(program: Sequence[ops.Op]) -> list[Node] | None:
    """Fuse two gate products into a `Prepare`, if the program opens with two of one normed input and their `MatMul`."""
    match program[:3]:
        case [ops.Prepare() as kept, ops.Prepare(rotation=None) as plain, ops.MatMul(accumulate=False) as multiply]:
            pairs = list(zip(multiply.products, multiply.outs, strict=True))
            gates = tuple(pair for pair in pairs if pair[0].x is plain.out)
            others = [pair for pair in pairs if pair[0].x is kept.out]
            if (
                replace(kept, rotation=None, out=plain.out) == plain
                and plain.norm
                and multiply.n_rows is plain.n_rows
                and len(gates) == 2 == len(pairs) - len(others) < len(pairs)
                and all(_is_gate(gate) and gate.matrix.spec.type == gates[0][0].matrix.spec.type for gate, _ in gates)
                and _is_dead(plain.out, program[3:])
            ):
                products, outs = zip(*others, strict=True)
                prepare = Preparation(kept, gates=gates, next_matrix=products[0].matrix)
                return [prepare, replace(multiply, products=products, outs=outs)]
    return None


def _leaves_its_norm(op: ops.DeltaNet, later: Sequence[ops.Op]) -> bool:
    match later[:1]:
        case [ops.Prepare(norm=None) as prepare]:
            return prepare.x is op.out and prepare.n_rows is op.n_rows and _is_dead(op.out, later[1:])
    return False


def fuse(program: Sequence[ops.Op]) -> Iterator[Node]:
    unfinished = None
    while program:
        op, later = program[0], program[1:]
        if isinstance(op, ops.DeltaNet) and _leaves_its_norm(op, later):
            yield Recurrence(unfinished := op)
        elif fused := _with_gates(program):
            yield from fused
            later = program[3:]
        elif isinstance(op, ops.Prepare):
            matrices = (product.matrix for following in later[:1] for product in _products(following))
            yield Preparation(op, unfinished, next_matrix=next(matrices, None))
            unfinished = None
        else:
            yield op
        program = later
