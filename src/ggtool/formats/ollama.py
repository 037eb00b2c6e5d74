"""A qwen35 file as Ollama lays it out, seen as the plain file of the same text model."""

from ggtool.formats.metadata import Metadata, Value, ValueType, u32
from ggtool.formats.tensors import StoredTensor

_BUNDLED = ("v.", "mm.", "mtp.")  # the vision tower, and a head under its Hugging Face names
_KV_HEADS = "qwen35.attention.head_count_kv"


def plain_keys(metadata: Metadata) -> dict[str, Value]:
    """Ollama lists the KV heads of each layer, with 0 for a recurrent one."""
    if _KV_HEADS not in metadata or metadata.values[_KV_HEADS].n_items is None:
        return metadata.values
    counts = metadata.get_list(_KV_HEADS, int)
    if len(set(counts) - {0}) != 1 or min(counts) < 0 or max(counts) >= 1 << 31:
        raise metadata.error(f"{_KV_HEADS} is {counts[:64]}; every attention layer must have the same number")
    if not metadata.get("qwen35.ssm.v_head_reordered", bool, True):
        raise metadata.error("its DeltaNet value heads are in Hugging Face's order, which is not supported")
    recurrent = Value.array(ValueType.BOOL, [count == 0 for count in counts])
    return metadata.values | {_KV_HEADS: u32(max(counts)), "qwen35.attention.recurrent_layers": recurrent}


def plain_names(tensors: dict[str, StoredTensor]) -> dict[str, str]:
    """For each tensor of the text model."""
    return {name: name + ".bias" * name.endswith(".ssm_dt") for name in tensors if not name.startswith(_BUNDLED)}
