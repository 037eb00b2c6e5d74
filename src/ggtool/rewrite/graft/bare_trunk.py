"""A model without its MTP head, as the file that it was before the head was put on."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from ggtool.formats.gguf_read import Gguf, alignment_of
from ggtool.formats.gguf_write import Placed, encode_header, pad, padded_chunks, place
from ggtool.formats.metadata import Value, ValueType
from ggtool.formats.tensors import read_chunks, read_exactly
from ggtool.progress import Advance
from ggtool.rewrite.provenance import count_types, is_provenance, read_record
from ggtool.rounding import round_up
from ggtool.weights.architecture import count_trunk_layers, head_names
from ggtool.weights.rotation import PREFIX, listed_matrices


@dataclass(frozen=True)
class BareTrunk:
    model: Gguf  # with only the trunk's keys and tensors
    table: list[Placed]
    data_bytes: int
    chunks: Callable[[], Iterator[bytes]]  # of the data
    padding: bytes = b""  # between header and data, less trailing zeros
    recorded_sha256: str | None = None

    def header(self) -> bytes:
        metadata = self.model.metadata
        unpadded = encode_header(metadata.values, self.table, self.model.version) + self.padding
        return pad(unpadded, alignment_of(metadata))

    def stream_data(self, take: Callable[[bytes], object], advance: Advance) -> str:
        """Pass the data to `take`. Returns the SHA-256 of header and data, which must be the recorded one."""
        digest = hashlib.sha256(self.header())
        for chunk in self.chunks():
            digest.update(chunk)
            take(chunk)
            advance(len(chunk))
        if self.recorded_sha256 not in (None, digest.hexdigest()):
            raise self.model.metadata.error(
                f"the trunk has changed since the graft: its SHA-256 is {digest.hexdigest()}, "
                f"not {self.recorded_sha256}"
            )
        return digest.hexdigest()


def _laid_out(model: Gguf, data_bytes: int | None) -> BareTrunk:
    """Lay out a trunk as the first `data_bytes` of its one file, gaps and all, or else as its tensors end to end."""
    tensors, start = list(model.tensors.values()), model.data_start
    if data_bytes is None or len(model.paths) > 1 or start + data_bytes > model.file_bytes:
        alignment = alignment_of(model.metadata)
        return BareTrunk(model, *place(tensors, alignment), partial(padded_chunks, tensors, alignment))
    table: list[Placed] = [(tensor, tensor.offset - start) for tensor in tensors]
    return BareTrunk(model, table, data_bytes, partial(read_chunks, model.path, start, data_bytes))


def _keys_before_any_graft(model: Gguf) -> dict[str, Value]:
    """Return the trunk's keys for a head that has no graft record. Every other key keeps its place and its type."""
    metadata, n_layers = model.metadata, count_trunk_layers(model.metadata)
    name = metadata.get("general.architecture", str)
    values = {key: value for key, value in metadata.values.items() if not is_provenance(key)}
    values.pop(f"{name}.nextn_predict_layers", None)
    values[f"{name}.block_count"] = Value.of(values[f"{name}.block_count"].type, n_layers)
    if (key := f"{name}.attention.recurrent_layers") in values:
        values[key] = Value.array(ValueType.BOOL, metadata.get_list(key, bool)[:n_layers])
    if rotated := set(head_names(model)) & set(listed := listed_matrices(metadata)):
        values[PREFIX + "weight_names"] = Value.array(ValueType.STRING, [n for n in listed if n not in rotated])
    return values


def bare_trunk(model: Gguf) -> BareTrunk:
    if not (in_head := head_names(model)):
        trunk = _laid_out(model, model.file_bytes - model.data_start)
        if len(model.paths) > 1:
            return trunk
        padding = read_exactly(model.path, model.header_bytes, model.data_start - model.header_bytes)
        return replace(trunk, padding=padding.rstrip(b"\0"))

    tensors = {name: tensor for name, tensor in model.tensors.items() if name not in in_head}
    if not any(name.startswith("blk.0.") for name in tensors):
        raise model.metadata.error("this is only a draft head; put it on a trunk with `ggtool graft`")
    if record := read_record(model.metadata):
        kept = {key: value for key, value in model.metadata.values.items() if key not in record.added}
        values = kept | record.replaced
    else:
        values = _keys_before_any_graft(model)
    bare = replace(model, metadata=replace(model.metadata, values=values), tensors=tensors)
    if record and count_types(tensors.values()) == record.types:
        return replace(_laid_out(bare, record.data_bytes), padding=record.padding, recorded_sha256=record.sha256)
    end = max(tensor.offset + tensor.n_bytes for tensor in tensors.values())
    is_appended = end <= min(model.tensors[name].offset for name in in_head)
    return _laid_out(bare, round_up(end, alignment_of(model.metadata)) - model.data_start if is_appended else None)
