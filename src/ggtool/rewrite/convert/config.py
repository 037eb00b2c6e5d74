"""A Hugging Face `config.json`, as GGUF metadata."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, Field, PositiveFloat

from ggtool.errors import GgtoolError
from ggtool.formats.json_file import check_json, read_json
from ggtool.formats.metadata import Value, ValueType, f32, string, u32
from ggtool.weights.families import FAMILIES

_ARCHITECTURES = {model_type: name for name, family in FAMILIES.items() for model_type in family.model_types}
_Size = Annotated[int, Field(gt=0, lt=1 << 31)]


class _Rope(BaseModel):
    rope_type: Literal["default", "linear", "llama3"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat = 10000.0
    partial_rotary_factor: PositiveFloat = 1.0
    mrope_section: list[Annotated[int, Field(ge=0, lt=1 << 31)]] = [11, 11, 10]
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: _Size = 8192


class _DeltaNet(BaseModel):
    linear_num_key_heads: _Size
    linear_num_value_heads: _Size
    linear_key_head_dim: _Size
    linear_value_head_dim: _Size
    linear_conv_kernel_dim: _Size
    full_attention_interval: _Size = 4
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None


class Config(BaseModel):
    architecture: str
    vocab_size: Annotated[int, Field(gt=0, le=1 << 24)]
    hidden_size: _Size
    intermediate_size: _Size
    num_hidden_layers: _Size
    num_attention_heads: _Size
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    max_position_embeddings: _Size
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: Literal["silu"] = "silu"
    use_sliding_window: Literal[False] | None = False
    tie_word_embeddings: bool = False
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    rope: _Rope
    delta_net: _DeltaNet | None

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def n_rope_dims(self) -> int:
        return int(self.head_size * self.rope.partial_rotary_factor)


def read_config(folder: Path, **overrides: object) -> Config:
    path = folder / "config.json"
    outer = read_json(path, dict[str, Any])
    text = outer | check_json(outer.get("text_config") or {}, path, dict[str, Any]) | overrides
    model_type = text.get("model_type")
    if (architecture := _ARCHITECTURES.get(str(model_type))) is None:
        raise GgtoolError(f"{path}: model_type {model_type!r} is not supported; {', '.join(_ARCHITECTURES)} are")
    if text.get("quantization_config") or text.get("quantization"):
        raise GgtoolError(f"{path}: this checkpoint is quantized already; convert its F32, F16 or BF16 original")
    hybrid = FAMILIES[architecture].is_hybrid
    # transformers 4 keeps RoPE settings at the top and in rope_scaling; 5 keeps them in rope_parameters.
    nested = check_json(text.get("rope_parameters") or text.get("rope_scaling") or {}, path, dict[str, Any])
    rope = {"partial_rotary_factor": 0.25 if hybrid else 1.0} | text | nested
    return check_json(
        text | {"architecture": architecture, "rope": rope, "delta_net": text if hybrid else None}, path, Config
    )


def _delta_net_keys(config: Config, net: _DeltaNet, n_head_blocks: int) -> dict[str, Value]:
    keys = {
        "rope.dimension_sections": Value.array(ValueType.I32, [*config.rope.mrope_section, 0, 0, 0, 0][:4]),
        "ssm.conv_kernel": u32(net.linear_conv_kernel_dim),
        "ssm.state_size": u32(net.linear_key_head_dim),
        "ssm.group_count": u32(net.linear_num_key_heads),
        "ssm.time_step_rank": u32(net.linear_num_value_heads),
        "ssm.inner_size": u32(net.linear_num_value_heads * net.linear_value_head_dim),
        "full_attention_interval": u32(net.full_attention_interval),
    }
    recurrent = [kind == "linear_attention" for kind in net.layer_types or []]
    if any(flag != ((layer + 1) % net.full_attention_interval != 0) for layer, flag in enumerate(recurrent)):
        keys["attention.recurrent_layers"] = Value.array(ValueType.BOOL, recurrent + [False] * n_head_blocks)
    return keys


def architecture_keys(config: Config, n_head_blocks: int) -> dict[str, Value]:
    keys = {
        "block_count": u32(config.num_hidden_layers + n_head_blocks),
        "context_length": u32(config.max_position_embeddings),
        "embedding_length": u32(config.hidden_size),
        "feed_forward_length": u32(config.intermediate_size),
        "attention.head_count": u32(config.num_attention_heads),
        "attention.head_count_kv": u32(config.num_key_value_heads or config.num_attention_heads),
        "attention.key_length": u32(config.head_size),
        "attention.value_length": u32(config.head_size),
        "attention.layer_norm_rms_epsilon": f32(config.rms_norm_eps),
        "rope.freq_base": f32(config.rope.rope_theta),
        "rope.dimension_count": u32(config.n_rope_dims),
    }
    if config.rope.rope_type == "linear":
        keys |= {"rope.scaling.type": string("linear"), "rope.scaling.factor": f32(config.rope.factor)}
    if config.delta_net:
        keys |= _delta_net_keys(config, config.delta_net, n_head_blocks)
    if n_head_blocks:
        keys["nextn_predict_layers"] = u32(n_head_blocks)
    name = config.architecture
    return {"general.architecture": string(name)} | {f"{name}.{key}": value for key, value in keys.items()}


def rope_factors(config: Config) -> NDArray[np.float32] | None:
    """Llama 3's divisor for each RoPE frequency: 1 for short waves, `factor` for long ones, blended between."""
    rope = config.rope
    if rope.rope_type != "llama3":
        return None
    wavelengths = 2 * math.pi * rope.rope_theta ** (np.arange(0, config.n_rope_dims, 2) / config.n_rope_dims)
    turns = rope.original_max_position_embeddings / wavelengths
    speeds = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [1 / rope.factor, 1])
    return np.asarray(1 / speeds, np.float32)
