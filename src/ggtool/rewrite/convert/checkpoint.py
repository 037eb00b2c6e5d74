"""Present a Hugging Face checkpoint as the GGUF that it corresponds to."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggtool.errors import GgtoolError
from ggtool.formats.metadata import Metadata, Value, string
from ggtool.formats.safetensors import Safetensors, read_safetensors
from ggtool.formats.tensors import F32, StoredTensor
from ggtool.rewrite import hf_names
from ggtool.rewrite.convert.config import architecture_keys, read_config, rope_factors
from ggtool.rewrite.convert.drafter import drafter_source, is_drafter
from ggtool.rewrite.convert.tokenizer import sampling_keys, tokenizer_keys
from ggtool.rewrite.graft.donor import find_head
from ggtool.rewrite.graft.head_norms import HeadNorms, needs_shift
from ggtool.rewrite.source import Source, SourceTensor
from ggtool.weights.architecture import (
    OUTPUT,
    ROPE_FACTORS,
    Architecture,
    block_index,
    head_block_keys,
    is_matrix,
    read_architecture,
    trunk_tensors,
)
from ggtool.weights.codecs import Floats, read_floats
from ggtool.weights.families import FAMILIES
from ggtool.weights.hadamard import swap_head_axes

log = logging.getLogger(__name__)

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
    if arch.family.rope_pairs == "adjacent" and role in ("attn_q", "attn_k"):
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
    if any(map(hf_names.is_vision, files.tensors)):
        log.info("the checkpoint's vision tower is left out; images need an encoder from --mmproj")
    for name in (*files.tensors, *files.unreadable):
        if hf_names.is_head(name) or hf_names.is_unused(name):
            continue
        if name in files.unreadable:
            raise GgtoolError(f"{folder}: tensor {name} is {files.unreadable[name]}; F32, F16 and BF16 are read")
        tensor = replace(files.tensors[name], name=hf_names.trunk_name(name, arch.family.ffn_norm) or name)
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


def _converted(conversion: _Conversion) -> SourceTensor:
    tensor = conversion.tensor
    kind = tensor.type if is_matrix(tensor) else F32
    return SourceTensor(tensor.name, tensor.shape, kind, conversion.read, None, tensor.n_bytes)


def _head(files: Safetensors, arch: Architecture, norms: HeadNorms, beside_raw_trunk: bool) -> list[SourceTensor]:
    tensors = find_head(files, _head_names(files), arch)
    shift = needs_shift(tensors, norms, beside_raw_trunk)
    return [_converted(_Conversion(tensor, add_one=shift and len(tensor.shape) == 1)) for tensor in tensors]


def _head_names(files: Safetensors) -> list[str]:
    return hf_names.head_among([*files.tensors, *files.unreadable])


def _model_source(folder: Path, files: Safetensors, name_key: dict[str, Value], norms: HeadNorms) -> Source:
    config = read_config(folder)
    has_head = bool(FAMILIES[config.architecture].ships_head and _head_names(files))
    metadata = Metadata(str(folder), architecture_keys(config, n_head_blocks=int(has_head)))
    arch = read_architecture(metadata, config.vocab_size)
    tensors = [_converted(_conversion(tensor, arch)) for tensor in _find_trunk(files, arch, config.tie_word_embeddings)]
    if has_head:
        tensors += _head(files, arch, norms, beside_raw_trunk=True)
    if (factors := rope_factors(config)) is not None:
        tensors.insert(0, SourceTensor(ROPE_FACTORS, factors.shape, F32, lambda _: factors[None], None, 0))
    metadata.values.update(name_key | sampling_keys(folder) | tokenizer_keys(folder, config))
    return Source(metadata, tensors, files.paths)


def _head_source(path: Path, folder: Path, files: Safetensors, trunk: Source | None, norms: HeadNorms) -> Source:
    """Present a head-only checkpoint, whose sizes come from its trunk or else from the config.json beside it."""
    if not _head_names(files):
        raise GgtoolError(f"{path}: --trunk is for a head or drafter, and no tensor here is named mtp.*")
    if trunk:
        kept = ("general.architecture", f"{read_architecture(trunk.metadata, 0).name}.", "tokenizer.")
        values = {key: value for key, value in trunk.metadata.values.items() if key.startswith(kept)}
        values |= head_block_keys(trunk.metadata)
    elif (folder / "config.json").exists():
        config = read_config(folder)
        values = architecture_keys(config, n_head_blocks=1)
        values |= tokenizer_keys(folder, config) if (folder / "tokenizer.json").exists() else {}
    else:
        raise GgtoolError(f"{path}: this MTP head has no config.json beside it; name its model with --trunk")
    metadata = Metadata(str(path), values)
    if not (arch := read_architecture(metadata, 0)).family.ships_head:
        raise metadata.error(f"its trunk is {arch.name}, whose heads come only as GGUF")
    return Source(metadata, _head(files, arch, norms, beside_raw_trunk=False), files.paths)


def checkpoint_source(path: Path, model_name: str, trunk: Source | None, norms: HeadNorms) -> Source:
    """Open a whole model, an MTP head or a DFlash drafter. Given a `trunk`, only the head of a whole model is taken."""
    folder, name_key = path if path.is_dir() else path.parent, {"general.name": string(model_name)}
    files = read_safetensors(path, keyword="mtp." if trunk else "")
    if is_drafter(folder):
        source = drafter_source(folder, files, trunk)
    elif trunk or 0 < len(_head_names(files)) == len(files.tensors) + len(files.unreadable):
        source = _head_source(path, folder, files, trunk, norms)
    elif path.is_dir():
        source = _model_source(folder, files, name_key, norms)
    else:
        raise GgtoolError(
            f"{path}: name the folder instead, so that its config.json and tokenizer are read too; "
            "or, to convert only an MTP head, pass --trunk"
        )
    source.metadata.values.update(name_key)
    beside = [file for file in folder.iterdir() if file.suffix in (".json", ".jinja")]
    return replace(source, paths=(*source.paths, *beside, *(trunk.paths if trunk else ())))
