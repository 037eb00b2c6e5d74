"""Present a Hugging Face folder as the GGUF that it corresponds to."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggtool.errors import GgtoolError
from ggtool.formats.metadata import Metadata, string
from ggtool.formats.safetensors import Safetensors, read_safetensors
from ggtool.formats.tensors import F32, StoredTensor
from ggtool.weights import hf_names
from ggtool.weights.architecture import (
    OUTPUT,
    ROPE_FACTORS,
    Architecture,
    block_index,
    read_architecture,
    trunk_tensors,
)
from ggtool.weights.codecs import Floats, read_floats
from ggtool.weights.donor import find_head
from ggtool.weights.hadamard import swap_head_axes
from ggtool.weights.hf_config import architecture_keys, read_config, rope_factors
from ggtool.weights.hf_tokenizer import sampling_keys, tokenizer_keys
from ggtool.weights.source import Source, SourceTensor

Order = NDArray[np.int32]


@dataclass(frozen=True)
class _Conversion:
    """How one Hugging Face tensor becomes its GGUF twin. An order lists the source index of each result."""

    tensor: StoredTensor
    first_axis: Order | None = None
    last_axis: Order | None = None
    add_one: bool = False
    negated_exp: bool = False

    def read(self, rows: range) -> Floats:
        if self.first_axis is None:
            values = read_floats(self.tensor, rows)
        else:
            sources = self.first_axis[rows.start : rows.stop]
            runs = np.split(sources, np.flatnonzero(np.diff(sources) != 1) + 1)
            values = np.concatenate([read_floats(self.tensor, range(int(run[0]), int(run[-1]) + 1)) for run in runs])
        if self.last_axis is not None:
            values = values[:, self.last_axis]
        if self.negated_exp:
            return -np.exp(values)
        return values + 1 if self.add_one else values


def _reordered(tensor: StoredTensor, order: Order) -> _Conversion:
    """Reorder a matrix's rows, or a vector's elements."""
    return _Conversion(tensor, last_axis=order) if len(tensor.shape) == 1 else _Conversion(tensor, first_axis=order)


def _conversion(tensor: StoredTensor, arch: Architecture) -> _Conversion:
    role = tensor.name.removesuffix(".weight").removesuffix(".bias").rsplit(".", 1)[-1]
    if arch.name == "llama" and role in ("attn_q", "attn_k"):
        # Each head goes from two halves to adjacent RoPE pairs.
        size = arch.attention.head_size
        order = np.arange(0, tensor.shape[0], size, dtype=np.int32)[:, None] + swap_head_axes(2, size // 2, 1)
        return _reordered(tensor, order.ravel())
    if (net := arch.delta_net) is None:
        return _Conversion(tensor)

    def value_order(head_size: int) -> Order:
        return swap_head_axes(net.n_key_heads, net.n_value_heads // net.n_key_heads, head_size)

    if role in ("attn_qkv", "ssm_conv1d"):
        n_key_rows = net.n_channels - net.n_values
        order = np.concatenate([np.arange(n_key_rows, dtype=np.int32), n_key_rows + value_order(net.head_size)])
        return _reordered(tensor, order)
    if role == "attn_gate":
        return _reordered(tensor, value_order(net.head_size))
    if role in ("ssm_alpha", "ssm_beta", "ssm_dt", "ssm_a"):
        return replace(_reordered(tensor, value_order(1)), negated_exp=role == "ssm_a")
    if role == "ssm_out":
        return _Conversion(tensor, last_axis=value_order(net.head_size))
    return _Conversion(tensor, add_one=role.endswith("norm") and role != "ssm_norm")


def _find_trunk(files: Safetensors, arch: Architecture, tied: bool) -> list[StoredTensor]:
    folder, found = files.paths[-1], {}
    for name in (*files.tensors, *files.unreadable):
        if hf_names.is_head(name) or hf_names.is_unused(name):
            continue
        if name in files.unreadable:
            raise GgtoolError(f"{folder}: tensor {name} is {files.unreadable[name]}; F32, F16 and BF16 are read")
        tensor = replace(files.tensors[name], name=hf_names.trunk_name(name, arch.ffn_norm) or name)
        # MLX lays this out as [C, K, 1] and has shifted its norms. Its shape gets it refused below.
        if tensor.name.endswith("ssm_conv1d.weight") and tensor.shape[1:2] == (1,):
            tensor = replace(tensor, shape=tensor.shape[:1] + tensor.shape[2:])
        found[tensor.name] = tensor
    if tied:
        found.pop(OUTPUT, None)
    elif OUTPUT not in found:
        raise GgtoolError(f"{folder}: tensor lm_head.weight is missing, and tie_word_embeddings is not set")
    if problem := trunk_tensors(arch).problem({name: tensor.shape for name, tensor in found.items()}):
        raise GgtoolError(f"{folder}: {problem}")
    return sorted(found.values(), key=lambda tensor: (block_index(tensor.name), tensor.name))


def _converted(tensor: StoredTensor, arch: Architecture) -> SourceTensor:
    kind = F32 if len(tensor.shape) == 1 or "ssm_conv1d" in tensor.name else tensor.type
    return SourceTensor(tensor.name, tensor.shape, kind, _conversion(tensor, arch).read, stored=None)


def folder_source(folder: Path, model_name: str) -> Source:
    config, files = read_config(folder), read_safetensors(folder)
    head = [name for name in (*files.tensors, *files.unreadable) if hf_names.is_head(name) and config.delta_net]
    values = architecture_keys(config, n_head_blocks=int(bool(head)))
    metadata = Metadata(str(folder), values)
    arch = read_architecture(metadata, config.vocab_size)
    stored = _find_trunk(files, arch, config.tie_word_embeddings) + (find_head(files, head, arch) if head else [])
    tensors = [_converted(tensor, arch) for tensor in stored]
    if (factors := rope_factors(config)) is not None:
        tensors.insert(0, SourceTensor(ROPE_FACTORS, factors.shape, F32, lambda _: factors[None], stored=None))
    values |= {"general.name": string(model_name)} | sampling_keys(folder) | tokenizer_keys(folder, config)
    return Source(metadata, tensors, (*files.paths, *(path for path in folder.iterdir() if path.is_file())))
