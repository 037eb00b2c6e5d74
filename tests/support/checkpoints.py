"""Hugging Face folders with seeded random weights. Sizes are odd on purpose: few are multiples of 16.

Run as a script, with torch and transformers installed, this records what transformers makes of them.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

TOKENS = list(np.random.RandomState(1).randint(0, 259, 37))
_COMMON = {
    "vocab_size": 261,
    "hidden_size": 40,
    "intermediate_size": 72,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "eos_token_id": 258,
}
CONFIGS = {
    "llama": _COMMON | {
        "model_type": "llama", "hidden_size": 60, "num_hidden_layers": 2, "tie_word_embeddings": True,
        "attention_bias": True, "mlp_bias": True, "rope_theta": 5000.0,
        "rope_scaling": {
            "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "qwen3": _COMMON | {
        "model_type": "qwen3", "num_hidden_layers": 2, "head_dim": 24, "tie_word_embeddings": False,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e6},
    },
    "qwen35": _COMMON | {
        "model_type": "qwen3_5_text", "num_hidden_layers": 3, "head_dim": 48, "tie_word_embeddings": False,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 20,
        "linear_value_head_dim": 20, "linear_conv_kernel_dim": 3,
        "rope_parameters": {
            "rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 2, 2],
            "mrope_interleaved": True,
        },
    },
}  # fmt: skip


def layer_shapes(config, is_linear):
    d, ffn, kind = config["hidden_size"], config["intermediate_size"], config["model_type"]
    shapes = {"input_layernorm": (d,), "post_attention_layernorm": (d,)}
    shapes |= {"mlp.gate_proj": (ffn, d), "mlp.up_proj": (ffn, d), "mlp.down_proj": (d, ffn)}
    if is_linear:
        n_heads, size = config["linear_num_value_heads"], config["linear_key_head_dim"]
        n_channels = (2 * config["linear_num_key_heads"] + n_heads) * size
        mixer = {"in_proj_qkv": (n_channels, d), "in_proj_z": (n_heads * size, d), "out_proj": (d, n_heads * size)}
        mixer |= {"in_proj_a": (n_heads, d), "in_proj_b": (n_heads, d), "norm": (size,)}
        mixer |= {"conv1d": (n_channels, 1, config["linear_conv_kernel_dim"])}
        shapes |= {f"linear_attn.{name}": shape for name, shape in mixer.items()}
        bare = {"linear_attn.A_log": (n_heads,), "linear_attn.dt_bias": (n_heads,)}
    else:
        size = config.get("head_dim", d // config["num_attention_heads"])
        n_queries, n_keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
        mixer = {"q_proj": (n_queries * (1 + (kind == "qwen3_5_text")), d), "k_proj": (n_keys, d)}
        mixer |= {"v_proj": (n_keys, d), "o_proj": (d, n_queries)}
        mixer |= {} if kind == "llama" else {"q_norm": (size,), "k_norm": (size,)}
        shapes |= {f"self_attn.{name}": shape for name, shape in mixer.items()}
        bare = {f"{name}.bias": shape[:1] for name, shape in shapes.items() if kind == "llama" and len(shape) == 2}
    return {f"{name}.weight": shape for name, shape in shapes.items()} | bare


def random_weights(shapes, zero_centred):
    rng, weights = np.random.RandomState(0), {}  # the legacy generator, whose stream is frozen
    for name, shape in shapes.items():
        values = rng.standard_normal(shape) * (0.3 if len(shape) == 1 else shape[-1] ** -0.5)
        is_plain_norm = "norm" in name and (not zero_centred or "linear_attn" in name)
        weights[name] = (values + is_plain_norm).astype(np.float32)
    return weights


def trunk_weights(config):
    table = (config["vocab_size"], config["hidden_size"])
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": table[1:]}
    shapes |= {} if config["tie_word_embeddings"] else {"lm_head.weight": table}
    for layer in range(config["num_hidden_layers"]):
        is_linear = "layer_types" in config and config["layer_types"][layer] == "linear_attention"
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in layer_shapes(config, is_linear).items()}
    return random_weights(shapes, zero_centred=config["model_type"] == "qwen3_5_text")


def _tokenizer():
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [*map(chr, visible), *map(chr, range(256, 512 - len(visible))), "Ġt"]
    return {
        "model": {"type": "BPE", "vocab": {text: index for index, text in enumerate(tokens)}, "merges": [["Ġ", "t"]]},
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
        "added_tokens": [{"id": 257, "content": "<think>"}, {"id": 258, "content": "<|im_end|>", "special": True}],
    }


def write_checkpoint(folder, config, weights):
    """In two shards, with their index."""
    folder.mkdir(exist_ok=True)
    weight_map = {
        name: f"model-0000{1 + (name.startswith('mtp') or 'layers.1' in name)}-of-00002.safetensors" for name in weights
    }
    for shard in set(weight_map.values()):
        save_file({name: weights[name] for name in weights if weight_map[name] == shard}, folder / shard)
    documents = {
        "config": config,
        "tokenizer": _tokenizer(),
        "model.safetensors.index": {"metadata": {}, "weight_map": weight_map},
    }
    for name, document in documents.items():
        (folder / f"{name}.json").write_text(json.dumps(document))
    return folder


def _record(path):
    import torch
    from transformers import AutoModelForCausalLM

    logits = {}
    for name, config in CONFIGS.items():
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            write_checkpoint(Path(folder), config, trunk_weights(config))
            model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
            assert not any(report.values()), report
            logits[name] = model(torch.tensor([TOKENS])).logits[0].numpy()
    np.savez_compressed(path, **logits)


if __name__ == "__main__":
    _record(sys.argv[1])
