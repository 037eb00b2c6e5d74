"""Write GGUF files, a chunk at a time."""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ggtool.formats.gguf_read import Gguf, alignment_of
from ggtool.formats.metadata import Metadata, Value, encode_string
from ggtool.formats.output import whole_or_nothing
from ggtool.formats.tensors import StoredTensor, TensorSpec
from ggtool.progress import byte_progress
from ggtool.rounding import round_up

Placed = tuple[TensorSpec, int]  # a tensor and its offset from the start of the data


@dataclass(frozen=True)
class PendingTensor(TensorSpec):
    """A tensor whose bytes are made when the writer reaches it."""

    chunks: Callable[[], Iterable[bytes]]


Writable = StoredTensor | PendingTensor


def encode_header(values: Mapping[str, Value], table: Iterable[Placed], version: int = 3) -> bytes:
    """Encode everything before the padding that precedes the data."""
    entries = [
        encode_string(tensor.name)
        + struct.pack(f"<I{len(tensor.shape)}Q", len(tensor.shape), *reversed(tensor.shape))
        + struct.pack("<IQ", tensor.type.legacy_id or tensor.type.ggml_id, offset)
        for tensor, offset in table
    ]
    start = struct.pack("<4sIQQ", b"GGUF", version, len(entries), len(values))
    return b"".join([start, *(value.encode(key) for key, value in values.items()), *entries])


def pad(data: bytes, alignment: int) -> bytes:
    return data + bytes(-len(data) % alignment)


def place(tensors: Iterable[TensorSpec], alignment: int, start: int = 0) -> tuple[list[Placed], int]:
    """Lay tensors end to end from `start`. Also returns where the last one's padding ends."""
    table = []
    for tensor in tensors:
        table.append((tensor, start))
        start += round_up(tensor.n_bytes, alignment)
    return table, start


def padded_chunks(tensors: Iterable[Writable], alignment: int) -> Iterator[bytes]:
    """Yield the data that `place` describes."""
    for tensor in tensors:
        n_bytes = 0
        for chunk in tensor.chunks():
            n_bytes += len(chunk)
            yield chunk
        assert n_bytes == tensor.n_bytes, f"{tensor.name} gave {n_bytes} of {tensor.n_bytes} bytes"
        yield bytes(-n_bytes % alignment)


def planned_gguf(path: Path, values: dict[str, Value], specs: Sequence[TensorSpec]) -> Gguf:
    """Return the header of the file that `write_gguf` would write, with its offsets and size."""
    alignment = alignment_of(metadata := Metadata(path.name, values))
    table, data_bytes = place(specs, alignment)
    start = round_up(header_bytes := len(encode_header(values, table)), alignment)
    tensors = {spec.name: StoredTensor(spec.name, spec.shape, spec.type, path, start + at) for spec, at in table}
    return Gguf((path,), 3, metadata, tensors, header_bytes, start + data_bytes)


def write_gguf(
    path: Path,
    values: dict[str, Value],
    tensors: Sequence[Writable],
    inputs: Iterable[Path] = (),
    version: int = 3,
) -> int:
    """Write a whole file, never over one of `inputs`. Returns its size."""
    alignment = alignment_of(Metadata(str(path), values))
    table, data_bytes = place(tensors, alignment)
    header = pad(encode_header(values, table, version), alignment)
    with (
        whole_or_nothing(path, len(header) + data_bytes, inputs) as file,
        byte_progress(path.name, data_bytes) as advance,
    ):
        file.write(header)
        for chunk in padded_chunks(tensors, alignment):
            advance(file.write(chunk))
    return len(header) + data_bytes
