"""Hugging Face tensor names, and the GGUF names they become."""

import re

_GLOBAL = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
}
_LAYER = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
}
_HEAD = {
    "fc": "nextn.eh_proj",
    "norm": "nextn.shared_head_norm",
    "pre_fc_norm_embedding": "nextn.enorm",
    "pre_fc_norm_hidden": "nextn.hnorm",
}
_DRAFTER = {
    "fc.weight": "fc.weight",
    "hidden_norm.weight": "enc.output_norm.weight",
    "candidate_selector.hidden_projection.weight": "selector_hidden.weight",
    "candidate_selector.predecessor_codebook": "selector_predecessor.weight",
    "candidate_selector.successor_codebook": "selector_successor.weight",
}
_DRAFTER_LAYER = {
    "attention_conv.base_kernel": "attn_conv_base",
    "attention_conv.kernel_projection.weight": "attn_conv_proj.weight",
    "mlp_conv.base_kernel": "ffn_conv_base",
    "mlp_conv.kernel_projection.weight": "ffn_conv_proj.weight",
}
_HEAD_PREFIX = re.compile(r"(model\.|language_model\.)*mtp\.")


def _split_suffix(name: str) -> tuple[str, str]:
    stem = re.sub(r"\.(weight|bias)$", "", name)
    return stem, name[len(stem) :]


def _in_layer(stem: str, ffn_norm: str) -> str | None:
    return ffn_norm if stem == "post_attention_layernorm" else _LAYER.get(stem)


def is_head(name: str) -> bool:
    return _HEAD_PREFIX.match(name) is not None


def head_among(names: list[str]) -> list[str]:
    """Return the tensors of a checkpoint's MTP head. MLX exports a head alone, without `mtp.` before its names."""
    return names if "pre_fc_norm_embedding.weight" in names else list(filter(is_head, names))


def is_vision(name: str) -> bool:
    return re.match(r"(model\.)?(visual|vision_tower)\.", name) is not None


def is_unused(name: str) -> bool:
    """Whether a tensor is left out: the vision tower, and tables that follow from the configuration."""
    return is_vision(name) or name.endswith("rotary_emb.inv_freq")


def trunk_name(name: str, ffn_norm: str) -> str | None:
    stem, suffix = _split_suffix(re.sub(r"^(model\.|language_model\.)+", "", name))
    if layer := re.fullmatch(r"layers\.(\d+)\.(.+)", stem):
        mapped = _in_layer(layer[2], ffn_norm)
        return mapped and f"blk.{layer[1]}.{mapped}{suffix}"
    return _GLOBAL[stem] + suffix if stem in _GLOBAL else None


def drafter_name(name: str) -> str | None:
    """Return the GGUF name of a DFlash drafter's tensor. Those that are not its own are named as in qwen3."""
    name = name.removeprefix("model.")
    if (layer := re.fullmatch(r"layers\.(\d+)\.(.+)", name)) and layer[2] in _DRAFTER_LAYER:
        return f"blk.{layer[1]}.{_DRAFTER_LAYER[layer[2]]}"
    return _DRAFTER.get(name) or trunk_name(name, "ffn_norm")


def head_name(name: str, prefix: str) -> str | None:
    """Return the GGUF name of an MTP head's tensor, with or without `mtp.` before it. `prefix` is its block."""
    stem, suffix = _split_suffix(_HEAD_PREFIX.sub("", name))
    in_layer = stem.removeprefix("layers.0.")
    mapped = _in_layer(in_layer, "post_attention_norm") if in_layer != stem else _HEAD.get(stem)
    return mapped and prefix + mapped + suffix
