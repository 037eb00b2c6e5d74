"""Launches for matrix products, and the one place that picks their kernel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

from ggtool.backends import ops
from ggtool.backends.gpu.context import Context
from ggtool.backends.gpu.device import Launch, Region
from ggtool.backends.gpu.layouts import WeightLayout, region_of, weight_layout
from ggtool.rounding import ceil_div

MAX_MERGED = 3
_ROUND_UNITS = 16


class _Epilogue(IntEnum):
    STORE = 0
    ADD = 1
    GATE = 2
    SWIGLU = 3


@dataclass(frozen=True)
class ProductKernel:
    """A group takes `n_panels` panels of 16 weight rows, and `n_rows` rows of the batch."""

    file: str
    name: str
    n_threads: int
    n_panels: int
    n_rows: int

    def shared_bytes(self, layout: WeightLayout) -> int:
        if self.n_panels == 1:
            return _ROUND_UNITS * self.n_rows * 16 * 4
        if self.file == "product_dot.cl":
            return 0
        return self.n_rows * (layout.unit_columns + 16 + 8 * (layout.unit_columns // layout.group_size + 1))


def product_kernel(layout: WeightLayout, width: int, has_matrix_units: bool) -> ProductKernel:
    """One row is bound by memory, and the dot-product kernel does the least work for each byte."""
    if width == 1:
        return ProductKernel("product_dot.cl", "mat_mul_one", 128, 1, 1)
    if has_matrix_units and layout.bits == 2:
        if width <= 32:
            n_rows = 8 if width <= 8 else 16
            return ProductKernel("product_mma.cu", f"mat_mul_mma_{n_rows}", 256, 1, n_rows)
        return ProductKernel("product_mma.cu", "mat_mul_mma_wide", 256, 8, 64)
    if width <= 64:
        return ProductKernel("product_dot.cl", "mat_mul_few", 128, 1, 8)
    return ProductKernel("product_dot.cl", "mat_mul_wide", 128, 16, 16)


def _launch(
    context: Context, count: ops.Buffer, parts: Sequence[tuple[ops.Product, ops.Buffer]], epilogue: _Epilogue
) -> Launch:
    x, layout = parts[0][0].x.handle, weight_layout(parts[0][0].matrix.spec.type)
    width = min(context.width(count, parts[0][1]), x.max_rows)
    kernel = product_kernel(layout, width, context.device.has_matrix_units)
    n_panels = sum(ceil_div(out.shape[1], 16) for _, out in (parts[:1] if epilogue == _Epilogue.SWIGLU else parts))
    matrices: list[Region | int | None] = []
    for product, out in parts:
        matrices += [product.matrix.handle, region_of(product.bias), region_of(out), out.shape[1]]
    matrices += [None, None, None, 0] * (MAX_MERGED - len(parts))
    return Launch(
        layout.source("product.h", kernel.file),
        kernel.name,
        (ceil_div(n_panels, kernel.n_panels), ceil_div(width, kernel.n_rows), 1),
        kernel.n_threads,
        kernel.shared_bytes(layout),
        (region_of(count), x.values, x.terms, x.stride // layout.unit_columns, int(epilogue), *matrices),
    )


def _kind(product: ops.Product) -> tuple[ops.Activations, WeightLayout]:
    """Products of one kind can share a launch."""
    return product.x, weight_layout(product.matrix.spec.type)


def mat_mul(op: ops.MatMul, context: Context) -> Iterator[Launch]:
    for kind in dict.fromkeys(map(_kind, op.products)):
        parts = [(product, out) for product, out in zip(op.products, op.outs, strict=True) if _kind(product) == kind]
        for start in range(0, len(parts), MAX_MERGED):
            epilogue = _Epilogue.ADD if op.accumulate else _Epilogue.STORE
            yield _launch(context, op.n_rows, parts[start : start + MAX_MERGED], epilogue)


def swi_glu(op: ops.SwiGlu, context: Context) -> Iterator[Launch]:
    if _kind(op.gate) == _kind(op.up):
        yield _launch(context, op.n_rows, [(op.gate, op.out), (op.up, op.out)], _Epilogue.SWIGLU)
    else:
        yield _launch(context, op.n_rows, [(op.gate, op.out)], _Epilogue.STORE)
        yield _launch(context, op.n_rows, [(op.up, op.out)], _Epilogue.GATE)
