"""Launches for matrix products, and the one place that picks their kernel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from ggtool.backends import ops
from ggtool.backends.gpu.arguments import Floats, Ints, OutFloats, OutWords, Structure, Words
from ggtool.backends.gpu.device import Launch
from ggtool.backends.gpu.layouts import StoredMatrix, WeightLayout
from ggtool.backends.gpu.lowering.context import Context
from ggtool.rounding import ceil_div

MAX_NARROW_ROWS = 16
_MAX_MERGED = 3
_ROUND_UNITS = 16
_MAX_NARROW_WARPS = {1: 10, 2: 8}  # by tiles of 8 rows, so that two groups fit the registers
_WIDE_ROWS = 64
_MAX_MEDIUM_ROWS = 256


class Epilogue(IntEnum):
    STORE = 0
    ADD = 1
    GATE = 2  # multiply by silu(out)
    SWIGLU = 3  # silu(first) * second


@dataclass(frozen=True)
class Projection(Structure):
    weights: Words
    bias: Floats
    out: OutFloats
    n_outputs: int


NO_PROJECTION = Projection(None, None, None, 0)


@dataclass(frozen=True)
class ProductArguments(Structure):
    n_rows: Ints
    x: Words
    x_terms: Words
    n_units: int
    epilogue: Epilogue
    first: Projection
    second: Projection
    third: Projection
    group_rows: int = 0  # this and the next are for `mat_mul_narrow`
    releases_early: bool = False

    def count_groups(self, n_panels: int) -> int:
        """Return the number of groups along the outputs, where each takes that many panels of one matrix."""
        parts = [self.first] if self.epilogue == Epilogue.SWIGLU else [self.first, self.second, self.third]
        return sum(ceil_div(part.n_outputs, 16 * n_panels) for part in parts)


@dataclass(frozen=True)
class ReorderArguments(Structure):
    weights: OutWords


def projection(product: ops.Product, out: ops.Buffer) -> Projection:
    return Projection(product.matrix.handle.start, product.bias, out, out.shape[1])


def to_fragments(matrix: StoredMatrix) -> Launch:
    files, unit_bytes = ("weights.h", "cuda/to_fragments.cu"), 4 * matrix.layout.unit_words
    arguments = ReorderArguments(matrix.start)
    return Launch(files, matrix.layout.macros, "to_fragments", (matrix.n_units, 1, 1), 32, unit_bytes, arguments)


def _on_dot_products(layout: WeightLayout, width: int, arguments: ProductArguments) -> Launch:
    kernel, n_panels, n_rows = ("mat_mul_one", 1, 1) if width == 1 else ("mat_mul_few", 1, 8)
    shared_bytes = _ROUND_UNITS * n_rows * 16 * 4
    if width > 64:
        kernel, n_panels, n_rows, shared_bytes = "mat_mul_many", 16, 16, 0
    groups = (ceil_div(arguments.count_groups(1), n_panels), ceil_div(width, n_rows), 1)
    return Launch(("weights.h", "product_dot.cl"), layout.macros, kernel, groups, 128, shared_bytes, arguments)


def _narrow(context: Context, layout: WeightLayout, width: int, arguments: ProductArguments, shape: str) -> Launch:
    n_items = arguments.n_units * (2 if arguments.epilogue == Epilogue.SWIGLU else 1)
    row_bytes, n_rows = n_items * 20 * 4, min(width, MAX_NARROW_ROWS)
    if n_rows * row_bytes > context.device.shared_bytes:
        n_rows = min(n_rows, 8)
    # Each warp should get as many items as any other. The sums need a half warp for each row of a tile.
    n_tiles = ceil_div(n_rows, 8)
    least_rounds, least_warps = ceil_div(n_items, _MAX_NARROW_WARPS[n_tiles]), ceil_div(n_rows, 2 * n_tiles)
    even_shares = (ceil_div(n_items, least_rounds + extra) for extra in (1, 0, 3))
    warps = context.variants.pick(f"warps for {8 * n_tiles} rows of {shape}", list(dict.fromkeys(even_shares)))
    releases_early = context.device.overlaps_launches and context.variants.pick("early release", (False, True))
    return Launch(
        ("weights.h", "cuda/product.h", "cuda/product_narrow.cu"),
        layout.macros | {"TILES": n_tiles},
        "mat_mul_narrow",
        (arguments.count_groups(1), ceil_div(width, n_rows), 1),
        32 * max(warps, least_warps),
        n_rows * row_bytes,
        replace(arguments, group_rows=n_rows, releases_early=releases_early),
    )


def _wide(layout: WeightLayout, width: int, arguments: ProductArguments, warp_panels: int) -> Launch:
    n_panels = 4 * warp_panels // (2 if arguments.epilogue == Epilogue.SWIGLU else 1)
    n_stages = 3 if warp_panels == 1 and layout.group_size == 128 else 4  # as in the kernel
    return Launch(
        ("weights.h", "cuda/product.h", "cuda/product_wide.cu"),
        layout.macros | {"PANELS": warp_panels},
        "mat_mul_wide" if warp_panels == 2 else "mat_mul_medium",
        (ceil_div(width, _WIDE_ROWS), arguments.count_groups(n_panels), 1),
        128,
        n_stages * _WIDE_ROWS * (128 + 16 * 128 // layout.group_size),
        arguments,
    )


def _on_matrix_units(context: Context, layout: WeightLayout, width: int, arguments: ProductArguments) -> Launch:
    shape = f"{arguments.count_groups(1)} x {arguments.n_units} units of {layout.unit_words} words"
    if width <= MAX_NARROW_ROWS:
        return _narrow(context, layout, width, arguments, shape)
    # By panels for each warp, where 0 is the narrow kernel. More panels take fewer instructions, and give fewer groups.
    if width <= _WIDE_ROWS:
        warp_panels = context.variants.pick(f"{width} rows of {shape}", (1, 0))
    elif layout.group_size < 128:  # the scales of two panels do not fit the registers
        warp_panels = 1
    elif width <= _MAX_MEDIUM_ROWS:
        warp_panels = context.variants.pick(f"128 rows of {shape}", (2, 1))
    else:
        warp_panels = 2
    if warp_panels == 0:
        return _narrow(context, layout, width, arguments, shape)
    return _wide(layout, width, arguments, warp_panels)


def _launch(
    context: Context, count: ops.Buffer, parts: Sequence[tuple[ops.Product, ops.Buffer]], epilogue: Epilogue
) -> Launch:
    x, layout = parts[0][0].x.handle, parts[0][0].matrix.handle.layout
    width = min(context.width(count, parts[0][1]), x.max_rows)
    first, second, third = [projection(*part) for part in parts] + [NO_PROJECTION] * (_MAX_MERGED - len(parts))
    n_units = x.stride // layout.unit_columns
    arguments = ProductArguments(count, x.values, x.terms, n_units, epilogue, first, second, third)
    if layout.in_fragments:
        return _on_matrix_units(context, layout, width, arguments)
    return _on_dot_products(layout, width, arguments)


def _kind(product: ops.Product) -> tuple[ops.Activations, WeightLayout]:
    """Return a key that is equal for products that can share a launch."""
    return product.x, product.matrix.handle.layout


def mat_mul(op: ops.MatMul, context: Context) -> Iterator[Launch]:
    for kind in dict.fromkeys(map(_kind, op.products)):
        parts = [(product, out) for product, out in zip(op.products, op.outs, strict=True) if _kind(product) == kind]
        for start in range(0, len(parts), _MAX_MERGED):
            epilogue = Epilogue.ADD if op.accumulate else Epilogue.STORE
            yield _launch(context, op.n_rows, parts[start : start + _MAX_MERGED], epilogue)


def swi_glu(op: ops.SwiGlu, context: Context) -> Iterator[Launch]:
    if _kind(op.gate) == _kind(op.up):
        yield _launch(context, op.n_rows, [(op.gate, op.out), (op.up, op.out)], Epilogue.SWIGLU)
    else:
        yield _launch(context, op.n_rows, [(op.gate, op.out)], Epilogue.STORE)
        yield _launch(context, op.n_rows, [(op.up, op.out)], Epilogue.GATE)
