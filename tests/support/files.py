"""The tiny ternary model, and altered copies of model files."""

import hashlib
import json
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np

from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.gguf_write import PendingTensor, write_gguf
from ggtool.formats.metadata import Value, ValueType, boolean, u32
from ggtool.formats.tensors import F32, FLOAT_TYPES
from ggtool.formats.vocabulary import TokenKind
from ggtool.weights import codecs

DATA = Path(__file__).parent.parent / "data"
TRUNK, HEAD = DATA / "bonsai-tiny.gguf", DATA / "bonsai-tiny-head.gguf"
ENCODER = DATA / "bonsai-tiny-mmproj.gguf"
IMAGES = {name: DATA / f"vision-{name}.png" for name in ("exact", "resized")}
CHAT_TEMPLATE = DATA / "chat-template.jinja"
HF_NAMES = {
    "nextn.eh_proj": "fc",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
    "attn_norm": "layers.0.input_layernorm",
    "post_attention_norm": "layers.0.post_attention_layernorm",
    "attn_output": "layers.0.self_attn.o_proj",
    **{f"attn_{x}": f"layers.0.self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"layers.0.self_attn.{x}_norm" for x in "qk"},
    **{f"ffn_{x}": f"layers.0.mlp.{x}_proj" for x in ("gate", "up", "down")},
}


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def raw_tensor(name, shape, kind, data):
    return PendingTensor(name, tuple(shape), kind, lambda: [data])


def float_tensor(name, values, kind=F32):
    return raw_tensor(name, values.shape, kind, codecs.encode(values, kind))


def rewrite(source, path, keys=None, tensors=None, version=3):
    """Copy a GGUF with some keys and tensors replaced or added. None removes one."""
    model = read_gguf(source)
    values = {key: value for key, value in (model.metadata.values | (keys or {})).items() if value is not None}
    merged = model.tensors | (tensors or {})
    write_gguf(path, values, [replace(tensor, name=name) for name, tensor in merged.items() if tensor], version=version)
    return path


def split(source, folder, n_shards):
    """Shards as llama-gguf-split writes them. Returns their paths."""
    model = read_gguf(source)
    tensors, paths = list(model.tensors.values()), []
    for index, part in enumerate(np.array_split(range(len(tensors)), n_shards)):
        keys = {
            "split.no": Value.of(ValueType.U16, index),
            "split.count": Value.of(ValueType.U16, n_shards),
            "split.tensors.count": Value.of(ValueType.I32, len(tensors)),
        }
        paths.append(folder / f"model-{index + 1:05}-of-{n_shards:05}.gguf")
        write_gguf(paths[-1], model.metadata.values | keys if index == 0 else keys, [tensors[i] for i in part])
    return paths


def tied_variant(source, path):
    """A rotated model whose embedding is also its output."""
    names = read_gguf(source).metadata.get_list("prism.hadamard.weight_names", str)
    keys = {
        "prism.hadamard.version": u32(2),
        "prism.hadamard.tied_output": boolean(True),
        "prism.hadamard.weight_names": Value.array(ValueType.STRING, [n for n in names if n != "output.weight"]),
    }
    return rewrite(source, path, keys, {"output.weight": None})


def infill_variant(source, path):
    """A model whose last merged tokens are those for filling in the middle, stored as user-defined."""
    marks = ["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"]
    values = read_gguf(source).metadata.values
    texts, kinds, merges = (values[f"tokenizer.ggml.{key}"].decode() for key in ("tokens", "token_type", "merges"))
    place = slice(256 + len(merges) - len(marks), 256 + len(merges))
    texts[place], kinds[place] = marks, [TokenKind.USER_DEFINED] * len(marks)
    keys = {
        "tokenizer.ggml.tokens": Value.array(ValueType.STRING, texts),
        "tokenizer.ggml.token_type": Value.array(ValueType.I32, kinds),
        "tokenizer.ggml.merges": Value.array(ValueType.STRING, merges[: -len(marks)]),
    }
    return rewrite(source, path, keys)


def write_safetensors(path, arrays, dtype="F32"):
    kind = next(kind for kind in FLOAT_TYPES if kind.name == dtype)
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in arrays.items():
        own = {"int64": "I64", "int32": "I32", "bool": "BOOL"}.get(values.dtype.name)
        encoded = values.tobytes() if own else codecs.encode(values, kind)
        offsets = [len(data), len(data) + len(encoded)]
        header[name] = {"dtype": own or dtype, "shape": values.shape, "data_offsets": offsets}
        data += encoded
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def head_as_safetensors(enorm=(0.2, 0.9), shift=-1, prefix="mtp."):
    """The tiny head with the embedding norm `enorm`: its arrays, with `shift` on every norm, and its GGUF values."""
    values = {name: codecs.read_floats(tensor) for name, tensor in read_gguf(HEAD).tensors.items()}
    values["blk.4.nextn.enorm.weight"] = np.linspace(*enorm, 256, dtype=np.float32)
    arrays = {f"{prefix}{hf}.weight": values[f"blk.4.{name}.weight"] for name, hf in HF_NAMES.items()}
    return {name: array + shift * (array.ndim == 1) for name, array in arrays.items()}, values
