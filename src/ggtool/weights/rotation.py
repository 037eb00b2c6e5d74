"""The `prism.hadamard.*` keys: which weights are stored rotated, and how."""

import re
from dataclasses import dataclass

from ggtool.formats.gguf_read import Gguf
from ggtool.formats.metadata import Metadata
from ggtool.weights.architecture import EMBEDDING, OUTPUT

PREFIX = "prism.hadamard."
_FIXED_VALUES = {"transform": "normalized-sylvester-walsh-hadamard", "axis": "input-last-dimension"}
_KEYS = {
    *_FIXED_VALUES,
    *("version", "block_size", "sign_mode", "sign_widths", "sign_values"),
    *("weight_names", "inverse_weight_names", "gdn_v_grouped", "tied_output"),
}
_LISTABLE = re.compile(r"(output|blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down)|ssm_out))\.weight")


@dataclass(frozen=True)
class RotationPlan:
    """A listed matrix computes W·H·(signs ⊙ x); a rotated embedding row z stands for signs ⊙ H·z."""

    block_size: int
    matrices: frozenset[str]
    embedding: bool
    tied_output: bool
    grouped_values: bool  # ssm_out takes its input heads in Hugging Face order
    signs: dict[int, list[int]]  # by row length; empty when every sign is +1


def listed_matrices(metadata: Metadata) -> list[str]:
    return metadata.get_list(PREFIX + "weight_names", str, [])


def _read_signs(metadata: Metadata, block_size: int) -> dict[int, list[int]]:
    mode = metadata.get(PREFIX + "sign_mode", str)
    if mode == "identity":
        return {}
    if mode != "explicit":
        raise metadata.error(f"{PREFIX}sign_mode is {mode!r}; only 'identity' and 'explicit' are understood")
    widths = metadata.get_list(PREFIX + "sign_widths", int)
    values = metadata.get_list(PREFIX + "sign_values", int)
    if not widths or len(set(widths)) != len(widths) or any(w <= 0 or w % block_size for w in widths):
        raise metadata.error(f"{PREFIX}sign_widths must be distinct multiples of {block_size}, not {widths[:8]}")
    if len(values) != sum(widths) or not set(values) <= {-1, 1}:
        raise metadata.error(f"{PREFIX}sign_values must be {sum(widths)} values, each 1 or -1")
    signs, start = {}, 0
    for width in widths:
        signs[width] = values[start : start + width]
        start += width
    return signs


def _check_tensors(plan: RotationPlan, model: Gguf) -> None:
    error = model.metadata.error
    for name in sorted(plan.matrices):
        if not _LISTABLE.fullmatch(name):
            raise error(f"{PREFIX}weight_names lists {name}, which cannot be rotated")
    for name in sorted(plan.matrices) + [EMBEDDING] * plan.embedding:
        if name not in model.tensors:
            raise error(f"tensor {name} is listed in {PREFIX}* but missing")
        width = model.tensors[name].n_columns
        if width % plan.block_size:
            raise error(f"{PREFIX}block_size, {plan.block_size}, does not divide the {width} columns of {name}")
        if plan.signs and width not in plan.signs:
            raise error(f"{PREFIX}sign_widths lacks {width}, the row length of {name}")
    if plan.tied_output != (plan.embedding and OUTPUT not in model.tensors):
        raise error(f"{PREFIX}tied_output must be set exactly when the embedding is rotated and {OUTPUT} is absent")


def read_rotation(model: Gguf) -> RotationPlan | None:
    """None for a plain model. Anything not understood is refused: ignoring it would give fluent nonsense."""
    metadata = model.metadata
    present = {key.removeprefix(PREFIX) for key in metadata.values if key.startswith(PREFIX)}
    if not present:
        return None
    version = metadata.get(PREFIX + "version", int)
    if version not in (1, 2):
        raise metadata.error(f"{PREFIX}version is {version}; versions 1 and 2 are understood")
    if unknown := present - _KEYS:
        raise metadata.error(f"the rotation key {PREFIX}{min(unknown)} is not understood")
    for key, expected in _FIXED_VALUES.items():
        if (found := metadata.get(PREFIX + key, str)) != expected:
            raise metadata.error(f"{PREFIX}{key} is {found!r}; only {expected!r} is understood")
    block_size = metadata.get(PREFIX + "block_size", int)
    if block_size <= 0 or block_size & (block_size - 1):
        raise metadata.error(f"{PREFIX}block_size is {block_size}; it must be a power of two")
    names = listed_matrices(metadata)
    if not names or len(set(names)) != len(names):
        raise metadata.error(f"{PREFIX}weight_names must list at least one tensor, and none twice")
    inverse_names = metadata.get_list(PREFIX + "inverse_weight_names", str, [])
    if inverse_names not in ([], [EMBEDDING]):
        raise metadata.error(f"{PREFIX}inverse_weight_names may list only {EMBEDDING}")
    tied_output = metadata.get(PREFIX + "tied_output", bool, False)
    if tied_output != (version == 2):
        raise metadata.error(f"{PREFIX}tied_output must be true exactly when the version is 2")
    plan = RotationPlan(
        block_size,
        frozenset(names),
        bool(inverse_names),
        tied_output,
        metadata.get(PREFIX + "gdn_v_grouped", bool, False),
        _read_signs(metadata, block_size),
    )
    _check_tensors(plan, model)
    return plan
