"""Chooses each tensor's type. The mixes and fallbacks are llama.cpp's, so that files of one name compare."""

import logging
import re
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass

from ggtool.formats.tensors import (
    F16,
    F32,
    FLOAT_TYPES,
    Q4_0,
    Q4_K,
    Q5_0,
    Q5_1,
    Q5_K,
    Q6_K,
    Q8_0,
    TERNARY_TYPES,
    TRIT_TYPES,
    TensorSpec,
    TensorType,
)
from ggtool.rewrite.source import Source
from ggtool.weights.architecture import EMBEDDING, OUTPUT, block_index, count_trunk_layers, is_matrix
from ggtool.weights.weight_types import is_mix, main_type

log = logging.getLogger(__name__)
SEARCHED_TYPES = (Q4_0, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K)  # those that an importance matrix improves
_FALLBACKS = {Q4_K: Q5_0, Q5_K: Q5_1, Q6_K: Q8_0}  # for rows that are no multiple of 256
_SENSITIVE = ("attn_v.weight", "attn_qkv.weight", "ffn_down.weight")
GATES = ("ssm_alpha.weight", "ssm_beta.weight")  # DeltaNet's: tiny, and each row steers a whole head


@dataclass(frozen=True)
class TypeRule:
    """A `--tensor-type` rule: matrices in whose name `pattern` is found get the type."""

    pattern: re.Pattern[str]
    type_name: str


def rules_to_make_runnable(tensors: Sequence[TensorSpec]) -> list[TypeRule]:
    """Give each matrix the smallest type with two more bits, whose rounding adds little to the error that it has."""

    def bits(kind: TensorType) -> float:
        return 8 * kind.block_bytes / kind.block_weights

    def finer(tensor: TensorSpec) -> TensorType:
        fitting = (kind for kind in (Q4_K, Q5_K, Q6_K) if tensor.n_columns % kind.block_weights == 0)
        return next((kind for kind in fitting if bits(kind) >= bits(tensor.type) + 2), Q8_0)

    return [TypeRule(re.compile(f"^{re.escape(tensor.name)}$"), finer(tensor).name) for tensor in tensors]


def is_table(tensor: TensorSpec) -> bool:
    """Whether a tensor's rows are looked up, so that an importance matrix has nothing to say about it."""
    return tensor.name.endswith((EMBEDDING, "embed_tokens.weight", "_predecessor.weight", "_successor.weight"))


def _fitting(tensor: TensorSpec, kind: TensorType) -> TensorType:
    for candidate in (kind, _FALLBACKS.get(kind, kind)):
        if tensor.n_columns % candidate.block_weights == 0:
            return candidate
    return F16 if tensor.type == F32 else tensor.type


def _in_mix(tensor: TensorSpec, type_name: str, n_blocks: int) -> TensorType:
    """Return a tensor's type. A mix favours sensitive ones in the first and last eighth, and in every third block."""
    block, eighth = block_index(tensor.name), n_blocks // 8
    is_favoured = block < eighth or block >= 7 * n_blocks // 8 or (block - eighth) % 3 == 2
    return Q6_K if is_mix(type_name) and is_favoured and tensor.name.endswith(_SENSITIVE) else main_type(type_name)


def head_type(tensor: TensorSpec, type_name: str) -> TensorType:
    """Return the type for a tensor of an MTP head, which a mix counts as its model's last block."""
    if not is_matrix(tensor):
        return tensor.type
    return _fitting(tensor, _in_mix(tensor, type_name, block_index(tensor.name) + 1))


def _current(kind: TensorType) -> TensorType:
    return main_type(kind.name) if kind.legacy_id else kind


def _by_type_name(source: Source, type_name: str) -> dict[str, TensorType]:
    """Return the type of each matrix that `--type` asks to change, before any fallback."""
    target, metadata = main_type(type_name), source.metadata
    matrices = list(filter(is_matrix, source.tensors))
    if target in FLOAT_TYPES:
        return {tensor.name: target for tensor in matrices}
    if target in TERNARY_TYPES and (trits := [tensor for tensor in matrices if tensor.type in TRIT_TYPES]):
        for tensor in trits:
            if tensor.n_columns % target.block_weights:
                raise metadata.error(
                    f"tensor {tensor.name} has rows of {tensor.n_columns}; "
                    f"{target.name} needs a multiple of {target.block_weights}"
                )
        return {tensor.name: target for tensor in trits}
    matrices = [tensor for tensor in matrices if not tensor.name.endswith(GATES)]
    if target in TERNARY_TYPES:  # an MTP head is dense even on a ternary trunk
        n_layers = count_trunk_layers(metadata)
        return {tensor.name: target for tensor in matrices if block_index(tensor.name) < n_layers}
    n_blocks = 1 + max(block_index(tensor.name) for tensor in source.tensors)
    wanted = {tensor.name: _in_mix(tensor, type_name, n_blocks) for tensor in matrices}
    if is_mix(type_name) and (output := OUTPUT if OUTPUT in wanted else EMBEDDING) in wanted:
        wanted[output] = Q6_K
    return wanted


def _by_rules(source: Source, rules: Sequence[TypeRule]) -> dict[str, TensorType]:
    wanted: dict[str, TensorType] = {}
    for rule in reversed(rules):  # the first match wins
        names = [tensor.name for tensor in source.tensors if is_matrix(tensor) and rule.pattern.search(tensor.name)]
        if not names:
            raise source.metadata.error(
                f"--tensor-type {rule.pattern.pattern} matches no matrix; `ggtool inspect --json` lists their names"
            )
        wanted |= dict.fromkeys(names, main_type(rule.type_name))
    return wanted


def _spare_unmeasured(source: Source, wanted: dict[str, TensorType], measured: Container[str]) -> None:
    """Keep up to 8 bits in a head that the importance matrix lacks, as most do, being made from the trunk alone."""
    n_layers = count_trunk_layers(source.metadata)
    lacking = [
        tensor
        for tensor in source.tensors
        if wanted.get(tensor.name) in SEARCHED_TYPES and tensor.name not in measured and not is_table(tensor)
    ]
    if head := [tensor for tensor in lacking if block_index(tensor.name) >= n_layers]:
        log.warning(
            "the importance matrix lacks %d matrices of the MTP head, so they keep up to 8 bits; "
            "--tensor-type 'blk\\.%d\\.=TYPE' overrides that",
            *(len(head), n_layers),
        )
        wanted |= {tensor.name: Q8_0 if tensor.type in FLOAT_TYPES else tensor.type for tensor in head}
    # llama-imatrix skips the output matrix unless it is asked.
    if trunk := [tensor.name for tensor in lacking if block_index(tensor.name) < n_layers and tensor.name != OUTPUT]:
        log.warning("the importance matrix lacks %d matrices, such as %s; they do without", len(trunk), trunk[0])


def choose_types(
    source: Source, type_name: str | None, rules: Sequence[TypeRule] = (), measured: Container[str] | None = None
) -> list[TensorType]:
    """Return each tensor's type in the output. `measured` names those in the importance matrix, if there is one."""
    ruled = _by_rules(source, rules)
    wanted = _by_type_name(source, type_name) if type_name else {}
    wanted = {name: kind for name, kind in wanted.items() if name not in ruled}
    if measured is not None:
        _spare_unmeasured(source, wanted, measured)
    wanted |= ruled

    kinds, n_served, misfits = [], 0, Counter[tuple[str, int, str]]()
    for tensor in source.tensors:
        kind = tensor.type
        if (asked := wanted.get(tensor.name)) is not None:
            kind = _fitting(tensor, asked)
            n_served += kind in (asked, _FALLBACKS.get(asked))
            if kind != asked:
                misfits[asked.name, asked.block_weights, kind.name] += 1
        kinds.append(_current(kind))
    if type_name and not n_served:
        reason = f", whose rows are multiples of {main_type(type_name).block_weights}" if wanted else ""
        raise source.metadata.error(f"no matrix can become {type_name}{reason or ': an MTP head stays dense'}")
    for (asked_name, block_weights, kind_name), count in misfits.items():
        log.warning(
            "%d matrices are %s, not %s: their rows are no multiple of %d", count, kind_name, asked_name, block_weights
        )
    return kinds
