"""A writer of a DFlash2 drafter of the published shape, for tests and benchmarks."""

from pathlib import Path

import numpy as np

from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.metadata import Metadata, Value, ValueType, f32, string, u32
from ggtool.formats.tensors import BF16, F32, I64, StoredTensor, TensorSpec
from ggtool.rewrite.source import Source, unchanged
from ggtool.rewrite.type_choice import choose_types
from ggtool.weights.architecture import block_index
from ggtool.weights.dflash import DRAFT_TO_TARGET, dflash_tensors, read_shape
from ggtool.weights.weight_types import FILE_TYPES
from support.flagship import N_LAYERS, N_VOCAB, Keys, write_without_weights

N_SHORT_VOCAB = 98_304
_TAPS = (6, 20, 34, 48, 62)
_SIZES = {
    "block_count": 5, "context_length": 262_144, "embedding_length": 5120, "feed_forward_length": 17408,
    "attention.head_count": 32, "attention.head_count_kv": 8, "attention.key_length": 128,
    "attention.value_length": 128, "attention.sliding_window": 2048, "block_size": 8, "conv_kernel_size": 2,
    "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16, "vocab_size": N_VOCAB,
}  # fmt: skip


def _keys(type_name: str, n_trunk_layers: int) -> Keys:
    return {
        "general.architecture": string("dflash"),
        "general.file_type": u32(FILE_TYPES[type_name]),
        **{f"dflash.{key}": u32(size) for key, size in _SIZES.items()},
        "dflash.target_layers": Value.array(ValueType.I32, [tap * n_trunk_layers // N_LAYERS for tap in _TAPS]),
        "dflash.rope.freq_base": f32(1e7),
        "dflash.attention.layer_norm_rms_epsilon": f32(1e-6),
        "tokenizer.ggml.model": string("none"),
        "tokenizer.ggml.mask_token_id": u32(248_070),
    }


def write_drafter(
    path: Path, short_vocabulary: bool = False, type_name: str = "Q4_K_M", n_trunk_layers: int = N_LAYERS
) -> Path:
    """Write the drafter. With `short_vocabulary` it has an output of its own, for the first 98,304 tokens."""
    metadata = Metadata(str(path), _keys(type_name, n_trunk_layers))
    shape = read_shape(
        metadata, N_VOCAB, has_selector=True, n_draft_vocab=N_SHORT_VOCAB if short_vocabulary else N_VOCAB
    )
    shapes = dflash_tensors(shape).required
    shapes.pop(DRAFT_TO_TARGET, None)
    unquantized = [
        unchanged(StoredTensor(name, shapes[name], BF16 if len(shapes[name]) == 2 else F32, path, 0))
        for name in sorted(shapes, key=lambda name: (block_index(name), name))
    ]
    kinds = choose_types(Source(metadata, unquantized, ()), type_name)
    tensors = [TensorSpec(tensor.name, tensor.shape, kind) for tensor, kind in zip(unquantized, kinds, strict=True)]
    tensors += [TensorSpec(DRAFT_TO_TARGET, (N_SHORT_VOCAB,), I64)] * short_vocabulary
    write_without_weights(path, metadata.values, tensors, is_sparse=True)
    if short_vocabulary:
        offset = read_gguf(path).tensors[DRAFT_TO_TARGET].offset
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(np.arange(N_SHORT_VOCAB, dtype=np.int64).tobytes())
    return path
