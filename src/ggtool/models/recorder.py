"""Records ops over scratch buffers that every layer, and every program of a model, reuses."""

from collections.abc import Hashable, Sequence

from ggtool.backends import ops
from ggtool.backends.base import Program, Room
from ggtool.backends.ops import Activations, Buffer, Product
from ggtool.models.batch import Batch, Capacity
from ggtool.models.weights import Linear, Weights

# The widest buffers, which are never needed at once. The gates in `attn_q` must outlast attention.
_ROOMS: dict[str, Room] = {
    "attn_qkv": "large",
    "inner": "large",
    "joined": "large",
    "attn_gate": "small",
    "attn_q": "small",
}


class Recorder:
    def __init__(self, weights: Weights, capacity: Capacity) -> None:
        self.weights = weights
        self.backend = weights.backend
        self.arch = weights.arch
        self.capacity = capacity
        self.batch = Batch(self.backend, capacity, self.arch.n_vocab, self.arch.width)
        self.ops: list[ops.Op] = []
        self._scratch: dict[Hashable, Buffer] = {}
        self._activations: dict[Hashable, Activations] = {}

    def scratch(self, name: str, n_columns: int) -> Buffer:
        if (name, n_columns) not in self._scratch:
            room, shape = _ROOMS.get(name), (self.capacity.max_rows, n_columns)
            self._scratch[name, n_columns] = self.backend.buffer_in(room, shape) if room else self.backend.buffer(shape)
        return self._scratch[name, n_columns]

    def finish(self) -> Program:
        """Compile what has been recorded, and start afresh."""
        program, self.ops = self.backend.compile(self.ops), []
        return program

    def prepare(self, x: Buffer, norm: Buffer | None, linears: Sequence[Linear], n_rows: Buffer) -> list[Product]:
        """Get `x` ready for each matrix, once for those that agree on rotation and form.

        The products must be used before the next call, whose activations take the same memory.
        """
        prepared: dict[Hashable, Activations] = {}
        products = []
        for linear in linears:
            weight_type, n_columns = linear.matrix.spec.type, x.shape[1]
            kind = (n_columns, linear.rotation, self.backend.activation_form(weight_type))
            if kind not in prepared:
                room, max_rows = len(prepared), self.capacity.max_rows
                if (room, kind) not in self._activations:
                    self._activations[room, kind] = self.backend.activations(weight_type, max_rows, n_columns, room)
                prepared[kind] = self._activations[room, kind]
                self.ops.append(ops.Prepare(n_rows, x, norm, self.arch.norm_eps, linear.rotation, prepared[kind]))
            products.append(Product(prepared[kind], linear.matrix, linear.bias))
        return products

    def project(self, x: Buffer, norm: Buffer | None, prefix: str, *names: str) -> tuple[Buffer, ...]:
        """Record matrix·N(x; norm) for each matrix `prefix + name` as one op, and return the outputs."""
        linears = [self.weights.linear(f"{prefix}{name}.weight") for name in names]
        outs = tuple(self.scratch(name, linear.matrix.spec.n_rows) for name, linear in zip(names, linears, strict=True))
        self.ops.append(ops.MatMul(self.batch.n_rows, tuple(self.prepare(x, norm, linears, self.batch.n_rows)), outs))
        return outs

    def add_projection(self, residual: Buffer, name: str, x: Buffer) -> None:
        """Record residual += matrix·x."""
        (product,) = self.prepare(x, None, [self.weights.linear(name)], self.batch.n_rows)
        self.ops.append(ops.MatMul(self.batch.n_rows, (product,), (residual,), accumulate=True))

    def embed(self, table: Linear, choices: Buffer | None = None) -> Buffer:
        out = self.scratch("embedded", self.arch.width)
        self.ops.append(ops.Embed(self.batch.n_rows, self.batch.tokens, table.matrix, table.rotation, out, choices))
        if self.batch.images:
            self.ops.append(self.batch.images.copy_into(out))
        return out

    def norm(self, x: Buffer, name: str, out: Buffer, column: int = 0) -> Buffer:
        self.ops.append(ops.Norm(self.batch.n_rows, x, self.weights.vector(name), self.arch.norm_eps, out, column))
        return out
