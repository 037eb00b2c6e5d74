"""A DFlash or DFlash2 drafter's sizes, and the tensors that they call for."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import MAX_ENTRIES, Gguf
from ggtool.formats.metadata import Metadata, string
from ggtool.formats.tensors import INDEX_TYPES, StoredTensor
from ggtool.weights.architecture import EMBEDDING, OUTPUT, Architecture, TensorSet, read_architecture, trunk_tensors

NAME = "dflash"
DRAFT_TO_TARGET = "d2t"  # the target's token for each row of a short output matrix
SELECTOR_TABLES = ("selector_predecessor.weight", "selector_successor.weight")
MAX_CANDIDATES = 64
_PLAIN_CANDIDATES = 32  # for each row, without a selector
_UNKNOWN_VOCABULARY = 1 << 31
# Parts of keys that only variants with other maths have.
_UNSUPPORTED = ("embedding_scale", "logit_scale", "attention.scale", "softcap", "hidden_activation", "hyper_conn")


@dataclass(frozen=True)
class SelectorShape:
    """The sizes of what DFlash2 adds to DFlash."""

    n_conv_taps: int
    conv_group_size: int
    rank: int
    n_candidates: int


@dataclass(frozen=True)
class DflashShape:
    arch: Architecture  # its layers are those of `qwen3`
    block_size: int
    taps: tuple[int, ...]  # the target's layers whose inputs it reads
    windows: tuple[int, ...]  # for each layer; 0 is none
    is_causal: bool
    mask_token: int
    selector: SelectorShape | None
    n_draft_vocab: int  # the rows of its output matrix

    @property
    def n_candidates(self) -> int:
        """The number of best tokens in a row that its draft is drawn from."""
        return min(self.selector.n_candidates if self.selector else _PLAIN_CANDIDATES, self.n_draft_vocab)


def is_dflash(file: Gguf) -> bool:
    return file.metadata.get("general.architecture", str) == NAME


def _size(metadata: Metadata, key: str, low: int, high: int, default: int | None = None) -> int:
    if not low <= (number := metadata.get(f"{NAME}.{key}", int, default)) <= high:
        raise metadata.error(f"{NAME}.{key} is {number}, and must be from {low} to {high}")
    return number


def _read_layers(metadata: Metadata, n_vocab: int) -> Architecture:
    for key, value in metadata.values.items():
        if key.startswith(f"{NAME}.") and any(part in key for part in _UNSUPPORTED) and value.decode() != "silu":
            raise metadata.error(f"{key}: this variant of DFlash is not supported")
    keys = {key.replace(NAME, "qwen3", 1): value for key, value in metadata.values.items() if key.startswith(NAME)}
    arch = read_architecture(Metadata(metadata.origin, keys | {"general.architecture": string("qwen3")}), n_vocab)
    # Every pair turns with the position, whatever sections the file lists.
    return replace(arch, rope=replace(arch.rope, sections=()))


def _read_windows(metadata: Metadata, n_layers: int) -> tuple[int, ...]:
    window = _size(metadata, "attention.sliding_window", 0, 1 << 24, 0)
    pattern = metadata.get_list(f"{NAME}.attention.sliding_window_pattern", bool, [True] * n_layers)
    if len(pattern) != n_layers:
        raise metadata.error(f"{NAME}.attention.sliding_window_pattern does not list {n_layers} layers")
    return tuple(window * is_windowed for is_windowed in pattern)


def _read_selector(metadata: Metadata, arch: Architecture) -> SelectorShape:
    selector = SelectorShape(
        _size(metadata, "conv_kernel_size", 1, 64),
        _size(metadata, "conv_group_size", 1, arch.width),
        _size(metadata, "selector_rank", 1, 1 << 16),
        _size(metadata, "selector_top_k", 1, min(MAX_CANDIDATES, arch.n_vocab)),
    )
    if arch.width % selector.conv_group_size:
        raise metadata.error(f"{NAME}.conv_group_size does not divide the width, {arch.width}")
    return selector


def dflash_tensors(shape: DflashShape) -> TensorSet:
    arch, d = shape.arch, shape.arch.width
    required = trunk_tensors(arch).required | {"fc.weight": (d, len(shape.taps) * d), "enc.output_norm.weight": (d,)}
    table = required.pop(EMBEDDING)
    if s := shape.selector:
        required |= dict.fromkeys(SELECTOR_TABLES, (arch.n_vocab, s.rank))
        required["selector_hidden.weight"] = (s.rank, d)
        for conv in (f"blk.{layer}.{part}_conv" for layer in range(arch.n_layers) for part in ("attn", "ffn")):
            required[f"{conv}_base"] = (2, s.n_conv_taps, d)
            required[f"{conv}_proj.weight"] = (2 * s.n_conv_taps * d // s.conv_group_size, d)
    output = {OUTPUT: (shape.n_draft_vocab, d), DRAFT_TO_TARGET: (shape.n_draft_vocab,)}
    if shape.n_draft_vocab < arch.n_vocab:
        required |= output
    return TensorSet(required, {EMBEDDING: table} | output)


def read_shape(metadata: Metadata, n_vocab: int, has_selector: bool, n_draft_vocab: int) -> DflashShape:
    arch = _read_layers(metadata, n_vocab)
    taps = tuple(metadata.get_list(f"{NAME}.target_layers", int))
    if not 0 < len(taps) <= MAX_ENTRIES or min(taps) < 0:
        raise metadata.error(f"{NAME}.target_layers must list layers of the target")
    if not 0 <= (mask_token := metadata.get("tokenizer.ggml.mask_token_id", int)) < n_vocab:
        raise metadata.error(f"its mask token, {mask_token}, is outside the vocabulary of {n_vocab}")
    return DflashShape(
        arch,
        _size(metadata, "block_size", 2, 1024, 16),
        taps,
        _read_windows(metadata, arch.n_layers),
        metadata.get(f"{NAME}.attention.causal", bool, False),
        mask_token,
        _read_selector(metadata, arch) if has_selector else None,
        n_draft_vocab,
    )


def _count_draft_tokens(file: Gguf, n_vocab: int) -> int:
    table, output = file.tensors.get(DRAFT_TO_TARGET), file.tensors.get(OUTPUT)
    if table is None:
        if output and output.n_rows < n_vocab:
            raise file.metadata.error(f"{OUTPUT} has {output.n_rows} rows for {n_vocab} tokens, and d2t is missing")
        return n_vocab
    if table.type not in INDEX_TYPES:
        raise file.metadata.error(f"tensor d2t is {table.type.name}, and must be I64 or I32")
    if output is None:
        raise file.metadata.error(f"tensor d2t names the rows of {OUTPUT}, which is missing")
    if table.shape != (output.n_rows,):
        raise file.metadata.error(f"tensor d2t has shape {list(table.shape)}, and {OUTPUT} has {output.n_rows} rows")
    if not 0 < output.n_rows <= n_vocab:
        raise file.metadata.error(f"tensor d2t lists {output.n_rows} tokens of a vocabulary of {n_vocab}")
    return output.n_rows


def check_dflash(file: Gguf, n_vocab: int) -> DflashShape:
    """Return the shape of a drafter for a vocabulary of `n_vocab`, if it has the tensors it needs and no other."""
    has_selector = "selector_hidden.weight" in file.tensors
    shape = read_shape(file.metadata, n_vocab, has_selector, _count_draft_tokens(file, n_vocab))
    if problem := dflash_tensors(shape).problem({name: tensor.shape for name, tensor in file.tensors.items()}):
        raise file.metadata.error(problem)
    return shape


def read_target_ids(table: StoredTensor, n_vocab: int, are_offsets: bool = False) -> NDArray[np.uint32]:
    """Return the target's token for each row of a drafter's output, if they are distinct tokens of the vocabulary.

    A GGUF's table holds those ids. A checkpoint's holds how far each is from its row.
    """
    stored = np.frombuffer(table.read_rows(), f"<i{table.type.block_bytes}")
    ids = stored + np.arange(len(stored), dtype=np.int64) * are_offsets
    for row in np.flatnonzero((ids < 0) | (ids >= n_vocab))[:1]:
        raise GgtoolError(
            f"{table.path}: tensor d2t gives row {row} the token {ids[row]}, outside the vocabulary of {n_vocab}"
        )
    tokens, counts = np.unique(ids, return_counts=True)
    for token in tokens[counts > 1][:1]:
        first, second = np.flatnonzero(ids == token)[:2]
        raise GgtoolError(f"{table.path}: tensor d2t gives rows {first} and {second} the same token, {token}")
    return np.asarray(ids, np.uint32)


def check_dflash_alone(file: Gguf) -> DflashShape:
    """Check a drafter whose target is not at hand. Only its tables, if it has any, tell the vocabulary's size."""
    table = file.tensors.get(DRAFT_TO_TARGET)
    names = (*SELECTOR_TABLES, EMBEDDING, *([] if table else [OUTPUT]))
    n_vocab = next((file.tensors[name].n_rows for name in names if name in file.tensors), _UNKNOWN_VOCABULARY)
    shape = check_dflash(file, n_vocab)
    if table:
        read_target_ids(table, n_vocab)
    return shape
