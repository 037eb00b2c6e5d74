"""GGUF files that other tools lay out differently, read as the standard file of the same model."""

from collections.abc import Iterable
from dataclasses import replace

from ggtool.errors import shortened
from ggtool.formats.metadata import Metadata, Value, ValueType, u32
from ggtool.formats.tensors import LEGACY_Q2_0, Q2_0, StoredTensor
from ggtool.rounding import round_up

_BUNDLED = ("v.", "mm.", "mtp.")  # Ollama's vision tower, and a head under its Hugging Face names
_KV_HEADS = "qwen35.attention.head_count_kv"


def legacy_tensors(tensors: Iterable[StoredTensor], file_bytes: int, alignment: int) -> dict[str, StoredTensor]:
    """Return a legacy file's tensors of type 42 in their true type, and nothing for any other file.

    First-generation Ternary-Bonsai files gave that id to what is now PQ2_0, with groups of 128; upstream
    gave it to Q2_0, with groups of 64. No header field says which, but the offsets do.
    """
    ordered = sorted(tensors, key=lambda tensor: tensor.offset)
    ends = [*(tensor.offset for tensor in ordered[1:]), file_bytes]
    retyped, is_legacy = {}, False
    for tensor, end in zip(ordered, ends, strict=False):
        if tensor.type != Q2_0:
            continue
        legacy = retyped[tensor.name] = replace(tensor, type=LEGACY_Q2_0)
        fits_upstream, fits_legacy = (
            end - tensor.offset in (form.n_bytes, round_up(form.n_bytes, alignment)) for form in (tensor, legacy)
        )
        if tensor.n_columns % LEGACY_Q2_0.block_weights or (fits_upstream and not fits_legacy):
            return {}
        is_legacy |= fits_legacy and not fits_upstream  # a tiny tensor fits both
    return retyped if is_legacy else {}


def keys_from_ollama(metadata: Metadata) -> dict[str, Value]:
    """Return a qwen35 file's standard keys. Ollama lists the KV heads of each layer, with 0 for a recurrent one."""
    if _KV_HEADS not in metadata or metadata.values[_KV_HEADS].n_items is None:
        return metadata.values
    counts = metadata.get_list(_KV_HEADS, int)
    if len(set(counts) - {0}) != 1 or min(counts) < 0 or max(counts) >= 1 << 31:
        raise metadata.error(
            f"{_KV_HEADS} is {shortened(str(counts), 200)}; every attention layer must have the same number"
        )
    if not metadata.get("qwen35.ssm.v_head_reordered", bool, True):
        raise metadata.error("its DeltaNet value heads are in Hugging Face's order, which is not supported")
    recurrent = Value.array(ValueType.BOOL, [count == 0 for count in counts])
    return metadata.values | {_KV_HEADS: u32(max(counts)), "qwen35.attention.recurrent_layers": recurrent}


def names_from_ollama(tensors: dict[str, StoredTensor]) -> dict[str, str]:
    """Map each tensor of the text model to its standard name."""
    return {name: name + ".bias" * name.endswith(".ssm_dt") for name in tensors if not name.startswith(_BUNDLED)}
