"""Fold the Hadamard rotation out of a model's weights, so that any runtime can read them."""

from dataclasses import replace
from functools import partial

import numba
import numpy as np
from numpy.typing import NDArray

from ggtool.formats.gguf_read import Gguf
from ggtool.formats.metadata import Metadata, string
from ggtool.formats.tensors import F32
from ggtool.rewrite.source import Source, SourceTensor, gguf_source
from ggtool.weights.architecture import EMBEDDING, check_model
from ggtool.weights.codecs import Floats
from ggtool.weights.hadamard import swap_head_axes
from ggtool.weights.rotation import PREFIX, RotationPlan

_DELTA_NET_OUTPUT = "ssm_out.weight"
_TRUNK_TYPES = "graft.trunk.types"


@numba.njit(nogil=True, cache=True)
def _butterflies(blocks: Floats) -> None:
    """`hadamard` of each row, in place and without its scale. NumPy would take minutes longer over the 27B."""
    for block in blocks:
        for start in range(0, len(block) - 3, 4):  # strides 1 and 2, which are too short for a loop
            a, b, c, d = block[start], block[start + 1], block[start + 2], block[start + 3]
            a, b, c, d = a + b, a - b, c + d, c - d
            block[start], block[start + 1], block[start + 2], block[start + 3] = a + c, b + d, a - c, b - d
        stride = 4 if len(block) >= 4 else 1
        while stride < len(block):
            for start in range(0, len(block), 2 * stride):
                low, high = block[start : start + stride], block[start + stride : start + 2 * stride]
                for i in range(stride):
                    low[i], high[i] = low[i] + high[i], low[i] - high[i]
            stride *= 2


def _read_plain(
    tensor: SourceTensor, block_size: int, factors: Floats, order: NDArray[np.int32] | None, rows: range
) -> Floats:
    """A stored row w meets H·(signs ⊙ P·x), so the plain row is Pᵀ·(signs ⊙ H·w). An embedding has no P."""
    values = tensor.read(rows)
    _butterflies(values.reshape(-1, block_size))
    values *= factors
    return values if order is None else values.take(order, axis=1)


def unrotated_source(model: Gguf, plan: RotationPlan) -> Source:
    source, value_order = gguf_source(model), None
    is_regrouped = plan.grouped_values and any(name.endswith(_DELTA_NET_OUTPUT) for name in plan.matrices)
    if is_regrouped and (net := check_model(model).delta_net):
        value_order = swap_head_axes(net.n_key_heads, net.n_value_heads // net.n_key_heads, net.head_size)
    factors = {width: np.array(signs, np.float32) / plan.block_size**0.5 for width, signs in plan.signs.items()}
    unsigned = np.array([plan.block_size**-0.5], np.float32)

    def plain(tensor: SourceTensor) -> SourceTensor:
        if tensor.name not in plan.matrices and not (tensor.name == EMBEDDING and plan.embedding):
            return tensor
        order = value_order if tensor.name.endswith(_DELTA_NET_OUTPUT) else None
        read = partial(_read_plain, tensor, plan.block_size, factors.get(tensor.n_columns, unsigned), order)
        return replace(tensor, type=F32, read=read, stored=None)

    values = {key: value for key, value in source.metadata.values.items() if not key.startswith(PREFIX)}
    if _TRUNK_TYPES in values:  # so that `graft --strip` sees a conversion even if no type changes
        values[_TRUNK_TYPES] = string(source.metadata.get(_TRUNK_TYPES, str) + ",rotated")
    return replace(source, metadata=Metadata(source.metadata.origin, values), tensors=list(map(plain, source.tensors)))
