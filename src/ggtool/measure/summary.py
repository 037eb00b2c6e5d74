"""What a model file holds, as plain data."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ggtool.formats.gguf_read import Gguf, read_gguf
from ggtool.formats.sniff import is_safetensors
from ggtool.formats.tensors import StoredTensor
from ggtool.rewrite import hf_names
from ggtool.rewrite.provenance import head_origin
from ggtool.weights import dflash
from ggtool.weights.architecture import block_index, check_model, count_trunk_layers, head_names
from ggtool.weights.families import FAMILIES
from ggtool.weights.rotation import read_rotation

Summary = dict[str, Any]


def _totals(tensors: Collection[StoredTensor]) -> Summary:
    return {
        "n_tensors": len(tensors),
        "n_params": sum(math.prod(tensor.shape) for tensor in tensors),
        "bytes": sum(tensor.n_bytes for tensor in tensors),
    }


def _contents(tensors: Collection[StoredTensor]) -> Summary:
    names = sorted({tensor.type.name for tensor in tensors})
    return _totals(tensors) | {
        "types": {name: _totals([tensor for tensor in tensors if tensor.type.name == name]) for name in names}
    }


def _listing(tensors: Collection[StoredTensor]) -> list[Summary]:
    return [{"name": t.name, "type": t.type.name, "shape": list(t.shape), "bytes": t.n_bytes} for t in tensors]


def _rotation(model: Gguf) -> Summary | None:
    plan = read_rotation(model)
    if plan is None:
        return None
    return {
        "block_size": plan.block_size,
        "n_matrices": len(plan.matrices),
        "signs": "explicit" if plan.signs else "identity",
        "embedding": plan.embedding,
        "tied_output": plan.tied_output,
    }


def _head(model: Gguf) -> Summary | None:
    metadata, names = model.metadata, head_names(model)
    if not names:
        return None
    return _contents([model.tensors[name] for name in names]) | {
        "origin": head_origin(metadata),
        "origin_file": metadata.optional("graft.donor.file", str),
        "tool": metadata.optional("graft.tool", str),
        "trunk_sha256": metadata.optional("graft.trunk.sha256", str),
    }


def _summarize_gguf(model: Gguf) -> Summary:
    metadata = model.metadata
    name = metadata.optional("general.architecture", str)
    has_layers = f"{name}.block_count" in metadata
    tokens = metadata.values.get("tokenizer.ggml.tokens")
    # A vocabulary, a head alone or another architecture is described, but cannot be checked.
    if runnable := name in FAMILIES and any(block_index(tensor) == 0 for tensor in model.tensors):
        check_model(model)
    drafts = name == dflash.NAME
    short_vocabulary = model.tensors.get(dflash.DRAFT_TO_TARGET) if drafts else None
    return {
        "format": f"GGUF v{model.version}",
        "files": [str(path) for path in model.paths],
        "name": metadata.optional("general.name", str),
        "architecture": name,
        "n_layers": count_trunk_layers(metadata) if has_layers else None,
        "width": metadata.optional(f"{name}.embedding_length", int),
        "n_ctx_train": metadata.optional(f"{name}.context_length", int),
        "n_vocab": tokens.n_items if tokens else None,
        "n_draft_vocab": short_vocabulary.n_columns if short_vocabulary else None,
        **_contents(model.tensors.values()),
        "rotation": _rotation(model) if runnable or drafts else None,
        "draft_head": _head(model) if has_layers else None,
        "tensors": _listing(model.tensors.values()),
    }


def summarize(path: Path) -> Summary:
    if not is_safetensors(path):
        return _summarize_gguf(read_gguf(path))
    from ggtool.formats.safetensors import read_safetensors

    files = read_safetensors(path)
    tensors = [*files.tensors.values(), *files.integers.values()]
    head = [tensor for name, tensor in files.tensors.items() if hf_names.is_head(name)]
    return {
        "format": "safetensors",
        "files": [str(shard) for shard in files.paths[:-1]],
        **_contents(tensors),
        "draft_head": _contents(head) if head else None,
        "tensors": _listing(tensors),
    }
