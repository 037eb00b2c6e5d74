"""Find the MTP head in a donor file, and check that it belongs on a trunk."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf, read_gguf
from ggtool.formats.gguf_write import PendingTensor, Writable
from ggtool.formats.safetensors import Safetensors, read_safetensors
from ggtool.formats.sniff import is_safetensors
from ggtool.formats.tensors import F32, StoredTensor
from ggtool.rewrite import hf_names
from ggtool.rewrite.graft.head_norms import HeadNorms, needs_shift
from ggtool.rewrite.provenance import TrainedFor, read_trained_for
from ggtool.weights.architecture import EMBEDDING, Architecture, count_trunk_layers, head_names, head_tensors
from ggtool.weights.codecs import read_floats, require_decodable
from ggtool.weights.rotation import PREFIX, listed_matrices

# Settings that change what a head computes without changing the shape of a tensor.
_SHARED_KEYS = (
    "attention.head_count",
    "attention.head_count_kv",
    "attention.layer_norm_rms_epsilon",
    "rope.freq_base",
    "rope.dimension_count",
)


@dataclass(frozen=True)
class Head:
    """An MTP head's tensors, named for the trunk's next block, and where they came from."""

    tensors: list[Writable]
    model_name: str
    paths: tuple[Path, ...]
    stored: list[StoredTensor]  # what writing `tensors` reads, and so what a remote donor is asked for
    embedding: StoredTensor | None = None  # the donor's own, unless that is rotated
    trained_for: TrainedFor | None = None


def _check_fit(tensors: list[StoredTensor], arch: Architecture, path: Path) -> None:
    if problem := head_tensors(arch).problem({tensor.name: tensor.shape for tensor in tensors}):
        raise GgtoolError(f"{path}: the head does not fit this trunk: {problem}")
    for tensor in tensors:
        require_decodable(tensor)


def _check_metadata(donor: Gguf, trunk: Gguf, arch: Architecture) -> None:
    error = donor.metadata.error
    if (n_layers := count_trunk_layers(donor.metadata)) != arch.n_layers:
        raise error(f"the head was made for a trunk of {n_layers} layers, and this one has {arch.n_layers}")
    for key in (f"{arch.name}.{key}" for key in _SHARED_KEYS):
        ours, theirs = trunk.metadata.optional(key, float), donor.metadata.optional(key, float)
        if ours is not None and theirs is not None and not math.isclose(ours, theirs, rel_tol=1e-6):
            raise error(f"the head was made with {key} = {theirs:g}, and the trunk has {ours:g}")
    if problem := _vocabulary_problem(donor, trunk):
        raise error(f"the head was made for another vocabulary: {problem}")


def _vocabulary_problem(donor: Gguf, trunk: Gguf) -> str | None:
    key = "tokenizer.ggml.tokens"
    stored = {model.metadata.values.get(key) for model in (donor, trunk)}
    if None in stored or len(stored) == 1:
        return None
    theirs, ours = donor.metadata.get_list(key, str), trunk.metadata.get_list(key, str)
    if len(theirs) != len(ours):
        return f"it has {len(theirs):,} tokens, and the trunk {len(ours):,}"
    # Converters name padding and added tokens differently, so only ordinary tokens must agree.
    kinds = trunk.metadata.get_list("tokenizer.ggml.token_type", int, [1] * len(ours))
    for token_id, (their_text, our_text, kind) in enumerate(zip(theirs, ours, kinds, strict=False)):
        if kind == 1 and their_text != our_text:
            return f"its token {token_id} is {their_text!r}, and the trunk's is {our_text!r}"
    return None


def head_of(donor: Gguf) -> Head:
    error, name = donor.metadata.error, donor.metadata.get("general.architecture", str)
    names = head_names(donor)
    if not names:
        if donor.metadata.get(f"{name}.nextn_predict_layers", int, 0):
            raise error("it declares an MTP head, but the head's tensors are missing")
        raise error("it has no MTP head")
    if rotated := set(names) & set(listed_matrices(donor.metadata)):
        raise error(f"the head's tensor {min(rotated)} is Hadamard-rotated; only plain heads can be grafted")
    tensors = [donor.tensors[name] for name in names]
    is_plain = not donor.metadata.get_list(PREFIX + "inverse_weight_names", str, [])
    embedding = donor.tensors.get(EMBEDDING) if is_plain else None
    model_name = donor.metadata.get("general.name", str, donor.path.stem)
    return Head([*tensors], model_name, donor.paths, tensors, embedding, read_trained_for(donor.metadata))


def _from_gguf(path: Path, trunk: Gguf, arch: Architecture) -> Head:
    donor = read_gguf(path)
    if (name := donor.metadata.get("general.architecture", str)) != arch.name:
        raise donor.metadata.error(f"the head's architecture is {name!r}, and the trunk's is {arch.name!r}")
    head = head_of(donor)
    _check_metadata(donor, trunk, arch)
    _check_fit(head.stored, arch, path)
    return head


def find_head(source: Safetensors, names: list[str], arch: Architecture) -> list[StoredTensor]:
    """Return the tensors `names` of a safetensors head, checked and under their GGUF names."""
    path, tensors = source.paths[-1], []
    for name in names:
        if name in source.unreadable:
            raise GgtoolError(f"{path}: tensor {name} is {source.unreadable[name]}; F32, F16 and BF16 are read")
        gguf_name = hf_names.head_name(name, arch.head_prefix)
        if gguf_name is None:
            raise GgtoolError(f"{path}: tensor {name} has no place in a one-layer MTP head")
        tensors.append(replace(source.tensors[name], name=gguf_name))
    _check_fit(tensors, arch, path)
    return sorted(tensors, key=lambda tensor: tensor.name)


def _as_f32(norm: StoredTensor, shift: bool) -> PendingTensor:
    return PendingTensor(norm.name, norm.shape, F32, lambda: [(read_floats(norm) + shift).tobytes()])


def _from_safetensors(path: Path, arch: Architecture, norms: HeadNorms) -> Head:
    source = read_safetensors(path, keyword="mtp.")
    names = hf_names.head_among([*source.tensors, *source.unreadable])
    if not names:
        raise GgtoolError(f"{path}: it has no MTP head: no tensor is named mtp.*")
    tensors = find_head(source, names, arch)
    shift = needs_shift(tensors, norms)
    converted = [_as_f32(tensor, shift) if len(tensor.shape) == 1 else tensor for tensor in tensors]
    return Head(converted, path.resolve().name if path.is_dir() else path.stem, source.paths, tensors)


def find_donor_head(path: Path, trunk: Gguf, arch: Architecture, norms: HeadNorms) -> Head:
    if is_safetensors(path):
        if not arch.family.ships_head:
            raise GgtoolError(f"{path}: a head for a {arch.name} model must be a GGUF, as `ggtool train-head` writes")
        return _from_safetensors(path, arch, norms)
    if norms == "raw":
        raise GgtoolError(f"{path}: --head-norms raw is for safetensors; a GGUF's norms are always shifted")
    return _from_gguf(path, trunk, arch)
