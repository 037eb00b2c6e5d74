"""Writes an image encoder of the real one's shape."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ggtool.formats.gguf_write import PendingTensor, write_gguf
from ggtool.formats.metadata import Value, ValueType, boolean, f32, string, u32
from ggtool.formats.tensors import F16, F32, Q8_0, TensorSpec
from ggtool.weights.vision import PROJECTOR, VisionShape, vision_tensors
from support.flagship import random_chunks, write_without_weights

SHAPE = VisionShape(1152, 4304, 5120, 27, 16, 16, 48, 1e-6, (0.5,) * 3, (0.5,) * 3)


def write_encoder(path: Path, n_layers: int = SHAPE.n_layers, has_weights: bool = True) -> Path:
    """Write random weights in the types of the Q8_0 file, or a hole in their place."""
    sizes = {
        "embedding_length": SHAPE.width, "feed_forward_length": SHAPE.ffn_width, "projection_dim": SHAPE.out_width,
        "block_count": n_layers, "attention.head_count": SHAPE.n_heads, "patch_size": SHAPE.patch_size,
        "image_size": SHAPE.table_side * SHAPE.patch_size, "spatial_merge_size": 2,
    }  # fmt: skip
    keys = {
        "general.architecture": string("clip"),
        "clip.projector_type": string(PROJECTOR),
        "clip.has_vision_encoder": boolean(True),
        "clip.use_gelu": boolean(True),
        "clip.vision.attention.layer_norm_epsilon": f32(SHAPE.norm_eps),
        "clip.vision.image_mean": Value.array(ValueType.F32, SHAPE.mean),
        "clip.vision.image_std": Value.array(ValueType.F32, SHAPE.deviation),
        **{f"clip.vision.{key}": u32(size) for key, size in sizes.items()},
    }
    rng, tensors = np.random.default_rng(0), []
    for name, shape in vision_tensors(replace(SHAPE, n_layers=n_layers)).required.items():
        spec = TensorSpec(name, shape, F32 if len(shape) != 2 or "embd" in name else F16 if "down" in name else Q8_0)
        drawn = TensorSpec("norm.weight", shape, F32) if re.search(r"ln\d?\.weight", name) else spec
        tensors.append(PendingTensor(**vars(spec), chunks=partial(random_chunks, drawn, rng)))
    if has_weights:
        write_gguf(path, keys, tensors)
    else:
        write_without_weights(path, keys, tensors, is_sparse=True)
    return path
