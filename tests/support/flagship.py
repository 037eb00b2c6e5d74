"""Writers of a model with the shapes of Ternary-Bonsai-2-27B and random weights, for tests and benchmarks."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Literal

import numpy as np

from ggtool.formats.gguf_write import PendingTensor, encode_header, pad, place, write_gguf
from ggtool.formats.metadata import Metadata, Value, ValueType, boolean, f32, string, u32
from ggtool.formats.tensors import BF16, F32, FLOAT_TYPES, Q8_0, TERNARY_TYPES, TQ1_0, TQ2_0, TensorSpec, TensorType
from ggtool.formats.vocabulary import TokenKind
from ggtool.weights import codecs
from ggtool.weights.architecture import EMBEDDING, OUTPUT, block_index, head_tensors, read_architecture, trunk_tensors
from ggtool.weights.weight_types import FILE_TYPES, main_type

Part = Literal["trunk", "head", "both"]
Content = Literal["random", "sparse", "header"]
Keys = dict[str, Value]

N_LAYERS, N_VOCAB = 64, 248_320
_SIZES = {
    "context_length": 262_144, "embedding_length": 5120, "feed_forward_length": 17408, "full_attention_interval": 4,
    "attention.head_count": 24, "attention.head_count_kv": 4, "attention.key_length": 256,
    "attention.value_length": 256, "rope.dimension_count": 64, "ssm.conv_kernel": 4, "ssm.state_size": 128,
    "ssm.group_count": 16, "ssm.time_step_rank": 48, "ssm.inner_size": 6144,
}  # fmt: skip
_CONTROL_TOKENS = {248_044: "<|endoftext|>", 248_045: "<|im_start|>", 248_046: "<|im_end|>"}
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_ALIGNMENT = 32
_POOL_WEIGHTS = 1 << 25


def _model_keys(n_layers: int, has_head: bool) -> Keys:
    sizes = _SIZES | {"block_count": n_layers + has_head} | ({"nextn_predict_layers": 1} if has_head else {})
    return {
        "general.architecture": string("qwen35"),
        "general.sampling.top_k": Value.of(ValueType.I32, 20),
        "general.sampling.top_p": f32(0.95),
        "general.sampling.temp": f32(1.0),
        "general.quantization_version": u32(2),
        **{f"qwen35.{key}": u32(size) for key, size in sizes.items()},
        "qwen35.rope.dimension_sections": Value.array(ValueType.I32, [11, 11, 10, 0]),
        "qwen35.rope.freq_base": f32(1e7),
        "qwen35.attention.layer_norm_rms_epsilon": f32(1e-6),
    }


def tokenizer_keys() -> Keys:
    """The 256 bytes, one merge, filler words, and ChatML's control tokens at their real ids."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [*map(chr, printable), *map(chr, range(256, 512 - len(printable))), "Ġt"]
    tokens += [_CONTROL_TOKENS.get(token, f"Ġw{token}") for token in range(len(tokens), N_VOCAB)]
    kinds = [TokenKind.CONTROL if token in _CONTROL_TOKENS else TokenKind.NORMAL for token in range(N_VOCAB)]
    keys = {
        "model": string("gpt2"),
        "pre": string("qwen35"),
        "tokens": Value.array(ValueType.STRING, tokens),
        "token_type": Value.array(ValueType.I32, kinds),
        "merges": Value.array(ValueType.STRING, ["Ġ t"]),
        "eos_token_id": u32(248_046),
        "padding_token_id": u32(248_044),
        "bos_token_id": u32(248_044),
        "add_bos_token": boolean(False),
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {
        "tokenizer.chat_template": string(_CHATML)
    }


def _rotation_keys(tensors: list[TensorSpec]) -> Keys:
    matrices = [tensor for tensor in tensors if tensor.type in TERNARY_TYPES and tensor.name != EMBEDDING]
    widths = sorted({tensor.n_columns for tensor in matrices})
    keys = {
        "version": u32(1),
        "block_size": u32(1024),
        "transform": string("normalized-sylvester-walsh-hadamard"),
        "axis": string("input-last-dimension"),
        "sign_mode": string("explicit"),
        "weight_names": Value.array(ValueType.STRING, [tensor.name for tensor in matrices]),
        "sign_widths": Value.array(ValueType.I32, widths),
        "sign_values": Value.array(ValueType.I32, np.random.default_rng(0).choice([-1, 1], sum(widths)).tolist()),
        "inverse_weight_names": Value.array(ValueType.STRING, [EMBEDDING]),
        "gdn_v_grouped": boolean(True),
    }
    return {f"prism.hadamard.{key}": value for key, value in keys.items()}


def describe(type_name: str, n_layers: int, part: Part) -> tuple[Keys, list[TensorSpec]]:
    """The keys but for the tokenizer's, and the tensors in the real file's order."""
    kind, keys = main_type(type_name), _model_keys(n_layers, has_head=part != "trunk")
    arch = read_architecture(Metadata("the 27B", keys), N_VOCAB)
    trunk, head, shapes = trunk_tensors(arch), head_tensors(arch), {}
    if part != "head":
        shapes |= trunk.required | {OUTPUT: trunk.optional[OUTPUT]}
    if part != "trunk":
        shapes |= head.required | {f"{arch.head_prefix}nextn.shared_head_norm.weight": (arch.width,)}

    def type_of(name: str) -> TensorType:
        if len(shapes[name]) == 1 or "conv1d" in name:
            return F32
        return Q8_0 if block_index(name) == n_layers else BF16 if "ssm_alpha" in name or "ssm_beta" in name else kind

    names = sorted(shapes, key=lambda name: (block_index(name), name))
    tensors = [TensorSpec(name, shapes[name], type_of(name)) for name in names]
    keys["general.file_type"] = u32(FILE_TYPES["Q8_0" if part == "head" else type_name])
    return keys | ({} if part == "head" or kind in (TQ1_0, TQ2_0) else _rotation_keys(tensors)), tensors


@cache
def _block_pool(kind: TensorType, n_columns: int) -> bytes:
    """Blocks whose scale keeps a product over `n_columns` near unit variance. Matrices are cut from it, for speed."""
    rng, shape = np.random.default_rng(n_columns), (_POOL_WEIGHTS // kind.block_weights, kind.block_weights)
    peak = 127 if kind == Q8_0 else 1
    codes = rng.integers(-peak, peak + 1, shape, np.int8)
    scales = rng.uniform(0.8, 1.2, (shape[0], 1)) / math.sqrt(n_columns * peak * (peak + 1) / 3)
    return codecs.encode(codes * scales.astype(np.float16).astype(np.float32), kind)


def random_chunks(tensor: TensorSpec, rng: np.random.Generator) -> Iterator[bytes]:
    if tensor.type in FLOAT_TYPES:
        values = rng.standard_normal(tensor.shape, np.float32) / math.sqrt(tensor.n_columns)
        is_norm, is_decay = tensor.name.endswith("norm.weight"), tensor.name.endswith("ssm_a")
        yield codecs.encode(1 + values if is_norm else -np.exp(values) / 8 if is_decay else values, tensor.type)
        return
    pool, block_bytes, n_left = _block_pool(tensor.type, tensor.n_columns), tensor.type.block_bytes, tensor.n_bytes
    while n_left:
        start = int(rng.integers(len(pool) // block_bytes // 2)) * block_bytes
        chunk = pool[start : start + n_left]
        n_left -= len(chunk)
        yield chunk


def write_without_weights(path: Path, keys: Keys, tensors: list[TensorSpec], is_sparse: bool) -> None:
    """Write a header. In a sparse file, a hole follows it that reads as zeros for every tensor."""
    table, data_bytes = place(tensors, _ALIGNMENT)
    with path.open("wb") as file:
        header_bytes = file.write(pad(encode_header(keys, table), _ALIGNMENT))
        if is_sparse:
            file.truncate(header_bytes + data_bytes)


def write_flagship(
    path: Path,
    type_name: str = "PTQ1_0",
    n_layers: int = N_LAYERS,
    part: Part = "trunk",
    content: Content = "random",
    gate_type: TensorType = BF16,
) -> Path:
    """Write the model. Bonsai 2 keeps DeltaNet's two gates in BF16, and Bonsai 2.5 in F32."""
    keys, tensors = describe(type_name, n_layers, part)
    tensors = [replace(tensor, type=gate_type) if tensor.type == BF16 else tensor for tensor in tensors]
    if content != "header":
        keys |= tokenizer_keys()
    if content == "random":
        rng = np.random.default_rng(27)
        write_gguf(path, keys, [PendingTensor(**vars(t), chunks=partial(random_chunks, t, rng)) for t in tensors])
        return path
    write_without_weights(path, keys, tensors, is_sparse=content == "sparse")
    return path


def write_flagship_header(path, head_type=Q8_0, gate_type=BF16):
    """Write the header of the 27B with its head, with no tokenizer and no weights behind it."""
    keys, tensors = describe("PTQ1_0", N_LAYERS, "both")
    types = {Q8_0: head_type, BF16: gate_type}
    table, _ = place([replace(tensor, type=types.get(tensor.type, tensor.type)) for tensor in tensors], 32)
    path.write_bytes(pad(encode_header(keys, table), 32))
    return path
