"""Ops as the named fields of the structs in `native/ops.h`, with addresses for arrays."""

from dataclasses import asdict

import numpy as np

from ggtool.backends import ops

Fields = dict[str, object]


def _value(value: object) -> object:
    match value:
        case np.ndarray():
            return value.ctypes.data
        case dict():
            return {name: _value(item) for name, item in value.items()}
        case ops.Buffer():
            return _value(value.handle)
        case ops.Matrix(spec, panels):
            sizes = {"n_rows": spec.n_rows, "n_columns": spec.n_columns}
            return _value({"type": spec.type.ggml_id, **sizes, "panels": panels})
        case ops.Activations():
            return _value({"n_columns": value.n_columns, **value.handle})
        case ops.KvCache(shape, tiers):
            types = {"key_type": shape.key_type.ggml_id, "value_type": shape.value_type.ggml_id}
            fast, slow = (tier.shape[1] for tier in tiers.values())
            return _value(asdict(shape) | types | tiers | {"n_tiles": fast + slow, "n_fast_tiles": fast})
        case ops.Rotation() | ops.Product() | ops.Selector():
            return _value(vars(value))
        case tuple():
            return [_value(item) for item in value]
    return value


def _derived_fields(op: ops.Op) -> Fields:
    """Return the fields that C++ needs spelt out, and that Python reads from the buffers' shapes."""
    match op:
        case ops.Norm():
            return {
                "n_columns": op.x.shape[1],
                "out": op.out.handle[0, op.column :],
                "out_stride": op.out.shape[1],
            }
        case ops.LayerNorm() | ops.Gelu():
            return {"n_columns": op.x.shape[1]}
        case ops.PickColumns():
            return {"n_columns": op.out.shape[1], "x_stride": op.x.shape[1]}
        case ops.CopyRows():
            target = op.target.handle[0, op.column :]
            return {"n_columns": op.source.shape[1], "target": target, "target_stride": op.target.shape[1]}
        case ops.StoreKv():
            return {
                "n_pairs": op.turns.shape[0],
                "adjacent_pairs": op.pairs == "adjacent",
                "n_heads": op.queries.shape[1] // op.cache.shape.head_size,
            }
        case ops.Attention():
            return {"n_heads": op.queries.shape[1] // op.cache.shape.head_size, "lasts": op.lasts or op.positions}
        case ops.BlockConv():
            return {"n_columns": op.x.shape[1], "n_taps": op.n_taps, "n_groups": op.n_groups}
        case ops.DeltaNet():
            return {**asdict(op.state.shape), "max_logged": op.state.max_logged, **op.state.handle}
        case ops.Choose():
            return {"n_vocab": op.logits.shape[1], "max_top": op.top.shape[1], "max_proposed": op.proposed.shape[1]}
        case ops.Walk():
            return {"n_candidates": op.top.shape[1]}
    return {}


def lower(op: ops.Op) -> Fields:
    return {name: _value(value) for name, value in (vars(op) | _derived_fields(op)).items()}
