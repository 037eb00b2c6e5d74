"""Hold a back end's kernels to the reference, on small random inputs in a model's own types and head sizes."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ggtool.backends import ops
from ggtool.backends.base import Backend
from ggtool.backends.recent_ring import COARSE_TYPES, recent_shape
from ggtool.backends.reference.backend import ReferenceBackend
from ggtool.formats.tensors import BF16, F16, F32, PTQ1_0, Q3_0, Q4_0, Q8_0, RUNNABLE_TYPES, StoredTensor, TensorType
from ggtool.weights.architecture import DeltaNetShape
from ggtool.weights.codecs import read_floats
from ggtool.weights.random_blocks import random_blocks

# Rounding activations to int8 costs about 1%. A wrong kernel costs about 100%.
TOLERANCE = 0.05
_WIDTHS = (130, 1, 5, 12, 20)  # one of each kernel's range. The first takes the others past a split
_MAX_ROWS, _N_COLUMNS, _N_OUTPUTS = max(_WIDTHS), 1024, 40
_N_VOCAB = 12_345  # enough for the best 20 tokens to leave some of a GPU's slices unread


@dataclass(frozen=True)
class Coverage:
    weight_types: frozenset[TensorType]
    caches: frozenset[tuple[TensorType, TensorType, int]]  # key type, value type and head size
    delta_net_sizes: frozenset[int]
    has_tiers: bool = False
    has_encoder: bool = False
    walks: frozenset[tuple[TensorType, ...]] = frozenset()  # the types of a selector's two tables, or none
    tied_types: frozenset[TensorType] = frozenset()  # of embeddings that are also multiplied, and laid out for that
    may_share_range: bool = True
    gates: frozenset[tuple[TensorType, TensorType]] = frozenset()  # the types of DeltaNet's channels and of its gates

    @staticmethod
    def of(program: Iterable[ops.Op]) -> "Coverage":
        caches, sizes, has_tiers = set(), set(), False
        has_encoder, walks = False, set[tuple[TensorType, ...]]()
        tables, multiplied, may_share_range = set[ops.Matrix](), set[ops.Matrix](), True
        gates, type_behind = set(), dict[ops.Buffer, TensorType]()
        for op in program:
            match op:
                case ops.Embed():
                    tables.add(op.table)
                case ops.MatMul():
                    multiplied.update(product.matrix for product in op.products)
                    type_behind |= {out: each.matrix.spec.type for out, each in zip(op.outs, op.products, strict=True)}
                case ops.SwiGlu():
                    multiplied.update((op.gate.matrix, op.up.matrix))
                case ops.Attention(cache=ops.KvCache(shape)):
                    caches.add((shape.key_type, shape.value_type, shape.head_size))
                    has_tiers |= shape.vram_cells < shape.n_cells
                    may_share_range &= shape.may_share_range
                case ops.LayerNorm():
                    has_encoder = True
                case ops.DeltaNet():
                    sizes.add(op.state.shape.head_size)
                    gates.add((type_behind[op.qkv], type_behind[op.alpha]))
                case ops.Walk(selector=s):
                    walks.add((s.predecessors.spec.type, s.successors.spec.type) if s else ())
        return Coverage(
            weight_types=frozenset(matrix.spec.type for matrix in tables | multiplied),
            caches=frozenset(caches),
            delta_net_sizes=frozenset(sizes),
            has_tiers=has_tiers,
            has_encoder=has_encoder,
            walks=frozenset(walks),
            tied_types=frozenset(matrix.spec.type for matrix in tables & multiplied),
            may_share_range=may_share_range,
            gates=frozenset(gates),
        )


# Every weight type, and the heads of the 27B.
EVERYTHING = Coverage(
    frozenset(RUNNABLE_TYPES),
    frozenset((kind, kind, 256) for kind in (F16, Q8_0, Q4_0, Q3_0)),
    frozenset([128]),
    has_encoder=True,
    walks=frozenset([(Q8_0, Q8_0)]),
    tied_types=frozenset([Q8_0]),
    gates=frozenset([(PTQ1_0, BF16), (PTQ1_0, F32)]),  # of Bonsai 2 and 2.5
)


class _Probe:
    """One program with an op of each kind. Each part reads random inputs, so one fault hides no other."""

    def __init__(self, backend: Backend, coverage: Coverage, folder: Path) -> None:
        self.backend = backend
        self._rng = np.random.default_rng(0)
        self._folder = folder
        self._ops: list[ops.Op] = []
        self._outputs: dict[str, ops.Buffer] = {}
        self._n_rows = backend.buffer((1,), np.int32)
        self._positions, self._slots = (backend.buffer((_MAX_ROWS,), np.int32) for _ in range(2))
        self._spans = backend.buffer((1,), ops.SPAN)
        # A recent ring hides the main cache from the first rows. So attention then starts after a stored batch.
        has_ring = any({key_type, value_type} & COARSE_TYPES for key_type, value_type, _ in coverage.caches)
        self._n_stored, self._cache_positions = _MAX_ROWS * has_ring, backend.buffer((_MAX_ROWS,), np.int32)
        for kind in sorted(coverage.weight_types, key=repr):
            self._add_products(kind, kind in coverage.tied_types)
        for cache in sorted(coverage.caches, key=repr):
            self._add_attention(*cache, coverage)
        for size in sorted(coverage.delta_net_sizes):
            self._add_delta_net(DeltaNetShape(1, 2, size, 4))
        for kinds in sorted(coverage.gates, key=repr):
            self._add_gates(*kinds)
        if coverage.has_encoder:
            self._add_row_maps()
        x, base, extra = self._random(_MAX_ROWS, 32), self._random(2, 2, 32), self._random(_MAX_ROWS, 8)
        out = self._output("block_conv", 32)
        self._ops.append(ops.BlockConv(self._n_rows, self._slots, x, base, extra, 1, out, accumulate=False))
        self._choose = self._add_choose()
        self._walks = [self._add_walk(kinds) for kinds in sorted(coverage.walks, key=repr)]
        self._program = backend.compile(self._ops)
        self._store = backend.compile([op for op in self._ops if isinstance(op, ops.StoreKv)]) if has_ring else None
        backend.load()

    def _random(self, *shape: int) -> ops.Buffer:
        return self.backend.constant(self._rng.standard_normal(shape, np.float32))

    def _output(self, name: str, n_columns: int) -> ops.Buffer:
        self._outputs[name] = self.backend.buffer((_MAX_ROWS, n_columns))
        return self._outputs[name]

    def _tensor(self, kind: TensorType, n_columns: int = _N_COLUMNS) -> StoredTensor:
        path = self._folder / f"{kind.name}-{self._rng.integers(1 << 62)}"
        path.write_bytes(random_blocks(self._rng, kind, _N_OUTPUTS, n_columns))
        return StoredTensor(kind.name, (_N_OUTPUTS, n_columns), kind, path, 0)

    def _matrix(self, kind: TensorType, n_columns: int = _N_COLUMNS) -> ops.Matrix:
        return self.backend.matrix(self._tensor(kind, n_columns))

    def _rotation(self) -> ops.Rotation:
        return ops.Rotation(256, self.backend.constant(self._rng.choice(np.array([-1, 1], np.float32), _N_COLUMNS)))

    def _add_gates(self, channel_type: TensorType, gate_type: TensorType) -> None:
        """Add the products that feed DeltaNet, which a GPU fuses if the gates are floats."""
        b, rows, x, norm = self.backend, self._n_rows, self._random(_MAX_ROWS, _N_COLUMNS), self._random(_N_COLUMNS)
        rotated, plain = (b.activations(kind, _MAX_ROWS, _N_COLUMNS) for kind in (channel_type, gate_type))
        gates = (ops.Product(plain, self._matrix(gate_type)) for _ in range(2))
        names = (f"{channel_type.name}/{gate_type.name} {part}" for part in ("channels", "first gate", "second gate"))
        outs = tuple(self._output(name, _N_OUTPUTS) for name in names)
        self._ops += [
            ops.Prepare(rows, x, norm, 1e-6, self._rotation(), rotated),
            ops.Prepare(rows, x, norm, 1e-6, None, plain),
            ops.MatMul(rows, (ops.Product(rotated, self._matrix(channel_type)), *gates), outs),
        ]

    def _add_row_maps(self) -> None:
        rows, x, mapped = self._n_rows, self._random(_MAX_ROWS, 300), self._output("gelu", 20)
        columns = self.backend.constant(np.array([ops.NO_COLUMN, *range(299, 280, -1)], np.uint32))
        self._ops += [
            ops.LayerNorm(rows, x, self._random(300), self._random(300), 1e-6, self._output("layer_norm", 300)),
            ops.PickColumns(rows, x, columns, 2, self._output("pick_columns", 20)),
            ops.PickColumns(rows, x, columns, 2, mapped),
            ops.Gelu(rows, mapped),
        ]

    def _add_products(self, kind: TensorType, is_tied: bool) -> None:
        b, rows, tensor, rotation = self.backend, self._n_rows, self._tensor(kind), self._rotation()
        product = ops.Product(b.activations(kind, _MAX_ROWS, _N_COLUMNS), b.matrix(tensor))
        tokens = b.constant(self._rng.integers(_N_OUTPUTS, size=_MAX_ROWS, dtype=np.int32))
        self._ops += [
            ops.Embed(rows, tokens, b.table(tensor), rotation, self._output(f"{kind.name} embed", _N_COLUMNS)),
            ops.Prepare(rows, self._random(_MAX_ROWS, _N_COLUMNS), self._random(_N_COLUMNS), 1e-6, rotation, product.x),
            ops.MatMul(rows, (product,), (self._output(f"{kind.name} mat_mul", _N_OUTPUTS),)),
            ops.SwiGlu(rows, product, product, self._output(f"{kind.name} swi_glu", _N_OUTPUTS)),
        ]
        if is_tied:
            out = self._output(f"tied {kind.name} embed", _N_COLUMNS)
            self._ops.append(ops.Embed(rows, tokens, product.matrix, rotation, out))

    def _add_attention(self, key_type: TensorType, value_type: TensorType, size: int, coverage: Coverage) -> None:
        b, batch = self.backend, (self._n_rows, self._cache_positions, self._slots)
        n_cells = self._n_stored + sum(_WIDTHS)
        sizes = (1, n_cells, 1, size, n_cells, 48 if coverage.has_tiers else n_cells)
        cache = b.kv_cache(ops.KvShape(key_type, value_type, *sizes, may_share_range=coverage.may_share_range))
        recent = b.kv_cache(shape) if (shape := recent_shape(cache.shape, _MAX_ROWS)) else None
        q, k, v = (self._random(_MAX_ROWS, n_heads * size) for n_heads in (2 * 3, 1, 1))
        norm, queries = b.constant(np.ones(size, np.float32)), b.buffer((_MAX_ROWS, 3 * size))
        turns = b.constant(ops.as_turns(1e4 ** -np.linspace(0, 1, size // 2)))
        out = self._output(f"{key_type.name}/{value_type.name} attention", 3 * size)
        self._ops += [
            ops.StoreKv(*batch, q, k, v, norm, norm, 1e-6, turns, "halves", True, cache, queries, recent=recent),
            ops.Attention(*batch, queries, q, cache, out, recent=recent),
        ]

    def _add_delta_net(self, shape: DeltaNetShape) -> None:
        b = self.backend
        qkv, z, alpha, beta = (self._random(_MAX_ROWS, width) for width in (shape.n_channels, shape.n_values, 2, 2))
        self._ops.append(
            ops.DeltaNet(
                *(self._n_rows, b.constant(np.ones(1, np.int32)), self._spans, self._positions, qkv, z, alpha, beta),
                conv=self._random(4, shape.n_channels),
                a=b.constant(np.full(2, -0.1, np.float32)),
                dt_bias=self._random(2),
                norm=self._random(shape.head_size),
                eps=1e-6,
                state=b.recurrent_state(shape, 1, 1),
                out=(mixed := b.buffer((_MAX_ROWS, shape.n_values))),
            )
        )
        # As in a model, so that the norm ends in the same kernel.
        product = ops.Product(b.activations(BF16, _MAX_ROWS, shape.n_values), self._matrix(BF16, shape.n_values))
        self._ops += [
            ops.Prepare(self._n_rows, mixed, None, 0, None, product.x),
            ops.MatMul(self._n_rows, (product,), (self._output(f"delta_net of {shape.head_size}", _N_OUTPUTS),)),
        ]

    def _add_choose(self) -> ops.Choose:
        b = self.backend
        cases = ((0, 0, 2), (1, 1, 0), (20, 0, 0))  # top-k, mask and tokens proposed
        settings = np.array([(7, 0.8, 0.9, 0.01, k, 3, 2, 0, 1, *rest) for k, *rest in cases], ops.CHOICE_SETTINGS)
        masks = b.constant(self._rng.integers(2**32, size=(1, _N_VOCAB // 32 + 1), dtype=np.uint32))
        proposed = b.constant(np.array([[(9, 0.6), (5, 0.4)]] * 3, ops.PROPOSED))
        inputs = (np.array([3], np.int32), self._rng.standard_normal((3, _N_VOCAB), np.float32), settings)
        adjustments = b.constant(np.array([(5, 3, 1.1, 0.2)], ops.ADJUSTMENT))
        count, logits, rules = map(b.constant, inputs)
        results = (b.buffer((3,), ops.CHOICE), b.buffer((3, 2), ops.CANDIDATE))
        op = ops.Choose(count, logits, rules, adjustments, *results, masks, proposed)
        self._ops.append(op)
        return op

    def _add_walk(self, table_types: tuple[TensorType, ...]) -> ops.Walk:
        """Add a greedy block of two rows and a sampled one of three, over a vocabulary that is listed backwards."""
        b, rank, n_rows, k = self.backend, 256, 5, 12
        top, selector = np.zeros((n_rows, k), ops.CANDIDATE), None
        top["token"] = [self._rng.permutation(_N_OUTPUTS)[:k] for _ in top]
        top["logit"] = self._rng.standard_normal(top.shape)
        if table_types:
            tensors = [self._tensor(kind, rank) for kind in table_types]
            # The selector's term should be about as large as the logits.
            hidden = self._rng.standard_normal((n_rows, rank), np.float32) / rank**0.5
            hidden /= math.prod(read_floats(tensor).std() for tensor in tensors)
            selector = ops.Selector(b.constant(hidden), *map(b.table, tensors))
        settings = np.array([(7, 0.8, 0.9, 0.01, 9, 3, 0, 0, 1, 0, 0)] * n_rows, ops.CHOICE_SETTINGS)
        settings["temperature"][0] = 0
        op = ops.Walk(
            n_rows=b.constant(np.array([n_rows], np.int32)),
            n_spans=b.constant(np.array([2], np.int32)),
            spans=b.constant(np.array([(0, 0, 3, 0, 0), (1, 3, 4, 0, 0)], ops.SPAN)),
            tokens=b.constant(np.arange(n_rows + 2, dtype=np.int32)),
            top=b.constant(top),
            vocabulary=b.constant(np.arange(_N_OUTPUTS, dtype=np.uint32)[::-1].copy()),
            selector=selector,
            settings=b.constant(settings),
            adjustments=b.constant(np.array([(_N_OUTPUTS - 1 - top["token"][2, 0], 2, 1.1, 0.2)], ops.ADJUSTMENT)),
            choices=b.buffer((n_rows,), ops.CHOICE),
            first_choice=b.constant(np.zeros(1, np.int32)),
            proposed=b.buffer(top.shape, ops.PROPOSED),
        )
        self._ops.append(op)
        return op

    def results(self) -> Iterator[tuple[str, np.ndarray]]:
        b, position = self.backend, 0
        if self._store:
            b.write(self._n_rows, [self._n_stored])
            b.write(self._cache_positions, list(range(self._n_stored)))
            self._store()
        for width in _WIDTHS:
            n_logged = int(position > 0)
            b.write(self._n_rows, [width])
            b.write(self._positions, list(range(position, position + width)))
            b.write(self._cache_positions, [self._n_stored + position + row for row in range(width)])
            b.write(self._slots, [0] * width)
            b.write(self._spans, [(0, 0, width, n_logged, n_logged + width - 1)])
            self._program()
            yield from ((f"{name}, {width} rows", b.read(out, width)) for name, out in self._outputs.items())
            position += width
        chosen = np.hstack([b.read(self._choose.choices, 3)["token"], b.read(self._choose.top, 3)["token"].ravel()])
        yield "choose", (chosen[:, None] == np.arange(_N_VOCAB)).astype(np.float32)
        for index, walk in enumerate(self._walks):
            drawn, proposed = (b.read(buffer, buffer.shape[0]) for buffer in (walk.choices, walk.proposed))
            is_drawn = proposed["token"] == drawn["token"][:, None]
            yield f"walk {index + 1}", is_drawn + proposed["probability"]


def probe_results(backend: Backend, coverage: Coverage) -> dict[str, np.ndarray]:
    """Return what each kernel gives at each width. `backend` must be new."""
    with tempfile.TemporaryDirectory() as folder:
        return dict(_Probe(backend, coverage, Path(folder)).results())


def kernel_errors(backend: Backend, coverage: Coverage) -> dict[str, float]:
    """Return the relative error of each kernel at each width. `backend` must be new."""
    found, expected = (probe_results(each, coverage) for each in (backend, ReferenceBackend()))
    with np.errstate(all="ignore"):
        return {
            name: float(np.linalg.norm(found[name] - right) / np.linalg.norm(right)) for name, right in expected.items()
        }


def disagreement(errors: dict[str, float]) -> str | None:
    wrong = [f"{name} (off by {error:.0%})" for name, error in errors.items() if not error < TOLERANCE]
    return (
        f"{len(wrong)} of {len(errors)} checks disagree with the reference: {'; '.join(wrong[:3])}" if wrong else None
    )
