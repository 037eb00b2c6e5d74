"""A DFlash drafter's checkpoint, as GGUF metadata and tensor names. Its values need no change."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf
from ggtool.formats.json_file import check_json, read_json
from ggtool.formats.metadata import Metadata, Value, ValueType, boolean, string, u32
from ggtool.formats.safetensors import Safetensors
from ggtool.rewrite import hf_names
from ggtool.rewrite.convert.config import Config, architecture_keys, read_config
from ggtool.rewrite.source import Source
from ggtool.weights.architecture import EMBEDDING, block_index
from ggtool.weights.dflash import check_dflash

_Count = Annotated[int, Field(ge=0, lt=(1 << 31) - 1)]
_DFLASH2_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")


class _Settings(BaseModel):
    """What a drafter adds to a qwen3 configuration, in `dflash_config` or beside it."""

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
    # Variants that ggtool does not run.
    rope_is_neox_style: Literal[True] = True
    attention_value_scale: Literal[1] | None = None
    input_embedding_scale: Literal[1] | None = None
    output_multiplier: Literal[1] | None = None
    final_logit_softcapping: Literal[0] | None = None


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
    """llama.cpp wants the trunk's tokenizer in the drafter, and its kind of RoPE."""
    table = next((tensor.shape for tensor in trunk.tensors if tensor.name == EMBEDDING), ())
    if table != (config.vocab_size, config.hidden_size):
        raise trunk.metadata.error(
            f"its embedding is {list(table)}, and the drafter was made for [{config.vocab_size}, {config.hidden_size}]"
        )
    keys = {key: value for key, value in trunk.metadata.values.items() if key.startswith("tokenizer.")}
    if any(key.endswith(".rope.dimension_sections") for key in trunk.metadata.values):
        keys["dflash.rope.dimension_sections"] = Value.array(ValueType.I32, [config.n_rope_dims // 2, 0, 0, 0])
    return keys


def read_drafter(folder: Path, files: Safetensors, trunk: Source | None) -> Gguf:
    """The header of its GGUF, with tensors that still lie in the safetensors."""
    path = folder / "config.json"
    outer = read_json(path, dict[str, Any])
    settings = check_json(outer | check_json(outer.get("dflash_config") or {}, path, dict[str, Any]), path, _Settings)
    config = read_config(folder, model_type="qwen3", use_sliding_window=False)
    if config.rope.rope_type == "llama3" or (folder / "mask_embedding.pt").exists():
        raise GgtoolError(f"{folder}: drafters with Llama 3's RoPE scaling or a mask_embedding.pt are not supported")
    values = architecture_keys(config.model_copy(update={"architecture": "dflash"}), n_head_blocks=0)
    values |= _drafter_keys(settings, config.num_hidden_layers)
    if trunk:
        values |= _keys_from_trunk(trunk, config)
    else:
        values |= {"tokenizer.ggml.model": string("none"), "dflash.vocab_size": u32(config.vocab_size)}
    values["tokenizer.ggml.mask_token_id"] = u32(settings.mask_token_id)

    for name, kind in files.unreadable.items():
        raise GgtoolError(f"{folder}: tensor {name} is {kind}; F32, F16 and BF16 are read")
    tensors = [replace(tensor, name=hf_names.drafter_name(name) or name) for name, tensor in files.tensors.items()]
    if not outer.get("has_embed_tokens", True):  # the table is there, but was not trained
        tensors = [tensor for tensor in tensors if tensor.name != EMBEDDING]
    tensors.sort(key=lambda tensor: (block_index(tensor.name), tensor.name))
    file = Gguf(files.paths, 3, Metadata(str(folder), values), {tensor.name: tensor for tensor in tensors}, 0, 0)
    check_dflash(file, config.vocab_size)
    return file
