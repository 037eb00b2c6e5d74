"""A DFlash drafter's checkpoint, presented as a GGUF. Of its values, only the offsets in `d2t` change."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf
from ggtool.formats.json_file import check_json, read_json
from ggtool.formats.metadata import Metadata, Value, ValueType, boolean, string, u32
from ggtool.formats.safetensors import Safetensors
from ggtool.formats.tensors import F32, I64, StoredTensor
from ggtool.rewrite import hf_names
from ggtool.rewrite.convert.config import Config, architecture_keys, read_config
from ggtool.rewrite.source import Source, SourceTensor, unchanged
from ggtool.weights.architecture import EMBEDDING, block_index, is_matrix
from ggtool.weights.codecs import Floats
from ggtool.weights.dflash import DRAFT_TO_TARGET, check_dflash, read_target_ids

_Count = Annotated[int, Field(ge=0, lt=(1 << 31) - 1)]
_DFLASH2_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
_AS_QWEN3 = {"model_type": "qwen3", "use_sliding_window": False}
_UNUSED = {"t2d", "verifier_lm_head.weight", "verifier_norm.weight"}  # only training reads these


class _Settings(BaseModel):
    """The keys that a drafter adds to a qwen3 configuration, in `dflash_config` or beside it."""

    target_layer_ids: list[_Count]
    mask_token_id: _Count
    block_size: _Count = 16
    conv_kernel_size: _Count | None = None
    conv_group_size: _Count | None = None
    selector_rank: _Count | None = None
    selector_top_k: _Count | None = None
    causal: bool | None = None
    is_causal: bool | None = None
    use_sliding_window: bool | None = None
    sliding_window: _Count | None = None
    layer_types: list[str] | None = None
    use_swa: bool = False
    swa_window_size: _Count | None = None
    draft_vocab_size: _Count | None = None
    has_embed_tokens: bool = True
    # Variants that ggtool does not run.
    rope_is_neox_style: Literal[True] = True
    attention_value_scale: Literal[1] | None = None
    input_embedding_scale: Literal[1] | None = None
    output_multiplier: Literal[1] | None = None
    final_logit_softcapping: Literal[0] | None = None


class _Speculators(BaseModel):
    """The keys in which a checkpoint of the speculators library differs. Most with a short vocabulary are such."""

    aux_hidden_state_layer_ids: list[Annotated[_Count, Field(ge=1)]]  # the layers that the taps enter
    layer_types: list[str] | None = None
    sliding_window_non_causal: bool = False
    sample_from_anchor: Literal[False] = False


def is_drafter(folder: Path) -> bool:
    if not (path := folder / "config.json").exists():
        return False
    config = read_json(path, dict[str, Any])
    return "dflash_config" in config or "DFlash" in str(config.get("architectures"))


def _drafter_keys(settings: _Settings, n_layers: int) -> dict[str, Value]:
    keys = {
        "block_size": u32(settings.block_size),
        # Hugging Face names the layer whose output is tapped, and GGUF the layer that it enters.
        "target_layers": Value.array(ValueType.I32, [layer + 1 for layer in settings.target_layer_ids]),
        "attention.causal": boolean(bool(settings.causal if settings.is_causal is None else settings.is_causal)),
    }
    keys |= {key: u32(size) for key in _DFLASH2_KEYS if (size := getattr(settings, key)) is not None}
    window = settings.swa_window_size or settings.sliding_window
    if window and (settings.use_swa or settings.use_sliding_window):
        by_layer = [kind == "sliding_attention" for kind in settings.layer_types or []]
        pattern = by_layer if by_layer and not settings.use_swa else [True] * n_layers
        keys["attention.sliding_window"] = u32(window)
        keys["attention.sliding_window_pattern"] = Value.array(ValueType.BOOL, pattern)
    return {f"dflash.{key}": value for key, value in keys.items()}


def _keys_from_trunk(trunk: Source, config: Config) -> dict[str, Value]:
    """Return the keys that llama.cpp wants from the trunk: its tokenizer, and its kind of RoPE."""
    table = next((tensor.shape for tensor in trunk.tensors if tensor.name == EMBEDDING), ())
    if table != (config.vocab_size, config.hidden_size):
        raise trunk.metadata.error(
            f"its embedding is {list(table)}, and the drafter was made for [{config.vocab_size}, {config.hidden_size}]"
        )
    keys = {key: value for key, value in trunk.metadata.values.items() if key.startswith("tokenizer.")}
    if any(key.endswith(".rope.dimension_sections") for key in trunk.metadata.values):
        keys["dflash.rope.dimension_sections"] = Value.array(ValueType.I32, [config.n_rope_dims // 2, 0, 0, 0])
    return keys


def _from_speculators(config: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return a configuration of the speculators library under the keys of DFlash's authors."""
    config = config | check_json(config["transformer_layer_config"], path, dict[str, Any])
    own = check_json(config, path, _Speculators)
    windowed = {kind == "sliding_attention" for kind in own.layer_types or []}
    # There, only a layer with a window can be causal within a block.
    is_causal = True in windowed and not own.sliding_window_non_causal
    if is_causal and False in windowed:
        raise GgtoolError(f"{path}: drafters in which only some layers are causal are not supported")
    taps = [layer - 1 for layer in own.aux_hidden_state_layer_ids]
    return config | {"target_layer_ids": taps, "causal": is_causal, "use_sliding_window": True in windowed}


def _find_tensors(folder: Path, files: Safetensors, settings: _Settings) -> dict[str, StoredTensor]:
    """Return the tensors that a GGUF holds, under its names and in its order."""
    unused = _UNUSED if settings.has_embed_tokens else {*_UNUSED, EMBEDDING}  # the table is there, but untrained
    names = {
        name: hf_names.drafter_name(name) or name.removeprefix("model.") for name in files.tensors | files.unreadable
    }
    found = []
    for name in (name for name in names if names[name] not in unused):
        if not (tensor := files.tensors.get(name) or (names[name] == DRAFT_TO_TARGET and files.integers.get(name))):
            readable = "I64 and I32" if names[name] == DRAFT_TO_TARGET else "F32, F16 and BF16"
            raise GgtoolError(f"{folder}: tensor {name} is {files.unreadable[name]}; {readable} are read")
        found.append(replace(tensor, name=names[name]))
    return {tensor.name: tensor for tensor in sorted(found, key=lambda tensor: (block_index(tensor.name), tensor.name))}


def _converted(tensor: StoredTensor, n_vocab: int) -> SourceTensor:
    def read_ids(_: range) -> Floats:
        return read_target_ids(tensor, n_vocab, are_offsets=True).astype(np.float32)[None]

    if tensor.name == DRAFT_TO_TARGET:
        return SourceTensor(tensor.name, tensor.shape, I64, read_ids, None, tensor.n_bytes)
    return replace(unchanged(tensor), type=tensor.type if is_matrix(tensor) else F32, stored=None)


def drafter_source(folder: Path, files: Safetensors, trunk: Source | None) -> Source:
    path = folder / "config.json"
    outer = read_json(path, dict[str, Any])
    if "transformer_layer_config" in outer:
        outer = _from_speculators(outer, path)
    settings = check_json(outer | check_json(outer.get("dflash_config") or {}, path, dict[str, Any]), path, _Settings)
    config = read_config(folder, **outer.get("transformer_layer_config", {}) | _AS_QWEN3)
    if config.rope.rope_type == "llama3" or (folder / "mask_embedding.pt").exists():
        raise GgtoolError(f"{folder}: drafters with Llama 3's RoPE scaling or a mask_embedding.pt are not supported")
    values = architecture_keys(config.model_copy(update={"architecture": "dflash"}), n_head_blocks=0)
    values |= _drafter_keys(settings, config.num_hidden_layers)
    if trunk:
        values |= _keys_from_trunk(trunk, config)
    else:
        values |= {"tokenizer.ggml.model": string("none"), "dflash.vocab_size": u32(config.vocab_size)}
    values["tokenizer.ggml.mask_token_id"] = u32(settings.mask_token_id)

    file = Gguf(files.paths, 3, Metadata(str(folder), values), _find_tensors(folder, files, settings), 0, 0)
    n_draft_vocab = check_dflash(file, config.vocab_size).n_draft_vocab
    if settings.draft_vocab_size not in (None, n_draft_vocab):
        raise GgtoolError(
            f"{path}: draft_vocab_size is {settings.draft_vocab_size}, but it drafts {n_draft_vocab} tokens"
        )
    return Source(file.metadata, [_converted(each, config.vocab_size) for each in file.tensors.values()], files.paths)
