"""Put an MTP head on a trunk, and take it off again.

A grafted file is a new header, the trunk's whole data section as it was, and the head's tensors.
"""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from ggtool import __version__
from ggtool.formats.gguf_read import Gguf, alignment_of, read_gguf
from ggtool.formats.gguf_write import Placed, encode_header, pad, padded_chunks, place
from ggtool.formats.metadata import Value, ValueType, string, u32
from ggtool.formats.output import whole_or_nothing
from ggtool.formats.tensors import StoredTensor, read_chunks, read_exactly
from ggtool.progress import byte_progress
from ggtool.rounding import round_up
from ggtool.weights.architecture import Architecture, check_model, head_names
from ggtool.weights.donor import Head, read_head
from ggtool.weights.head_norms import HeadNorms
from ggtool.weights.provenance import TrunkRecord, count_types, read_record
from ggtool.weights.rotation import read_rotation


@dataclass(frozen=True)
class Grafted:
    output: str
    bytes: int
    head_tensors: int
    trunk_sha256: str


@dataclass(frozen=True)
class Stripped:
    output: str
    bytes: int
    sha256: str
    verified: bool  # false if the file was converted after the graft, so that no hash applies


@dataclass(frozen=True)
class _DataSection:
    table: list[Placed]
    n_bytes: int
    chunks: Iterator[bytes]


def _copied(model: Gguf, tensors: list[StoredTensor], n_bytes: int) -> _DataSection:
    """The first `n_bytes` of a one-file model's data, gaps and all."""
    start = model.data_start
    table: list[Placed] = [(tensor, tensor.offset - start) for tensor in tensors]
    return _DataSection(table, n_bytes, read_chunks(model.path, start, n_bytes))


def _joined(tensors: list[StoredTensor], alignment: int) -> _DataSection:
    return _DataSection(*place(tensors, alignment), padded_chunks(tensors, alignment))


def _trunk_header(values: dict[str, Value], data: _DataSection, version: int, padding: bytes, alignment: int) -> bytes:
    return pad(encode_header(values, data.table, version) + padding, alignment)


def _head_keys(trunk: Gguf, arch: Architecture, head: Head) -> dict[str, Value]:
    count_key, layers_key = f"{arch.name}.block_count", f"{arch.name}.attention.recurrent_layers"
    keys = {
        count_key: Value.of(trunk.metadata.values[count_key].type, arch.n_layers + 1),
        f"{arch.name}.nextn_predict_layers": u32(1),
        "graft.tool": string(f"ggtool {__version__}"),
        "graft.donor.name": string(head.model_name),
        "graft.donor.file": string(head.paths[0].name),
        "graft.head_blocks": Value.array(ValueType.U32, [arch.n_layers]),
        "graft.head_tensor_count": u32(len(head.tensors)),
    }
    if layers_key in trunk.metadata:
        keys[layers_key] = Value.array(ValueType.BOOL, [*arch.recurrent, False])
    return keys


def _read_trunk(path: Path) -> tuple[Gguf, Architecture]:
    trunk = read_gguf(path)
    arch = check_model(trunk)
    read_rotation(trunk)
    if arch.name != "qwen35":
        raise trunk.metadata.error(f"only qwen35 models take an MTP head, and this one is {arch.name}")
    if head_names(trunk):
        raise trunk.metadata.error("it already has an MTP head; take that off first with `ggtool graft --strip`")
    return trunk, arch


def graft(trunk_path: Path, head_path: Path, output: Path, norms: HeadNorms = "auto") -> Grafted:
    """A split trunk is joined, and the recorded hash is that of the joined file."""
    trunk, arch = _read_trunk(trunk_path)
    head = read_head(head_path, trunk, arch, norms)
    values, tensors, alignment = trunk.metadata.values, list(trunk.tensors.values()), alignment_of(trunk.metadata)
    if len(trunk.paths) == 1:
        data = _copied(trunk, tensors, trunk.file_bytes - trunk.data_start)
        padding = read_exactly(trunk.path, trunk.header_bytes, trunk.data_start - trunk.header_bytes).rstrip(b"\0")
    else:
        data, padding = _joined(tensors, alignment), b""

    head_keys = _head_keys(trunk, arch, head)
    record = TrunkRecord("0" * 64, count_types(tensors), data.n_bytes, padding, {}, [])
    written = [*head_keys, *record.encode()]
    record.replaced.update({key: values[key] for key in written if key in values})
    record.added.extend(key for key in written if key not in values)
    head_table, data_bytes = place(head.tensors, alignment, round_up(data.n_bytes, alignment))

    def header(sha256: str) -> bytes:
        keys = values | head_keys | replace(record, sha256=sha256).encode()
        return pad(encode_header(keys, data.table + head_table, trunk.version), alignment)

    # Hashing the header as `strip` will rebuild it means that strip can always meet the hash.
    digest = hashlib.sha256(_trunk_header(values, data, trunk.version, padding, alignment))
    header_bytes = len(header(record.sha256))
    with (
        whole_or_nothing(output, header_bytes + data_bytes, trunk.paths + head.paths) as file,
        byte_progress(output.name, data_bytes) as advance,
    ):
        file.seek(header_bytes)
        gap = [bytes(-data.n_bytes % alignment)]
        for chunk in chain(_hashed(data.chunks, digest), gap, padded_chunks(head.tensors, alignment)):
            advance(file.write(chunk))
        file.seek(0)
        file.write(header(digest.hexdigest()))
    return Grafted(str(output), header_bytes + data_bytes, len(head.tensors), digest.hexdigest())


def _hashed(chunks: Iterable[bytes], digest: "hashlib._Hash") -> Iterator[bytes]:
    for chunk in chunks:
        digest.update(chunk)
        yield chunk


def strip(path: Path, output: Path) -> Stripped:
    model = read_gguf(path)
    in_head = set(head_names(model))
    if not in_head:
        raise model.metadata.error("it has no MTP head to strip")
    record = read_record(model.metadata)
    if record is None:
        raise model.metadata.error("its head was not grafted by ggtool, so there is no record of its trunk")
    values = {key: value for key, value in model.metadata.values.items() if key not in record.added} | record.replaced
    tensors = [tensor for name, tensor in model.tensors.items() if name not in in_head]
    alignment = alignment_of(model.metadata)

    unconverted = count_types(tensors) == record.types
    if unconverted and len(model.paths) == 1 and model.data_start + record.data_bytes <= model.file_bytes:
        data = _copied(model, tensors, record.data_bytes)
    else:
        data = _joined(tensors, alignment)
    header = _trunk_header(values, data, model.version, record.padding if unconverted else b"", alignment)

    digest, n_bytes = hashlib.sha256(), len(header) + data.n_bytes
    with whole_or_nothing(output, n_bytes, model.paths) as file, byte_progress(output.name, n_bytes) as advance:
        for chunk in _hashed(chain([header], data.chunks), digest):
            advance(file.write(chunk))
        if unconverted and digest.hexdigest() != record.sha256:
            raise model.metadata.error(
                f"the trunk has changed since the graft: its SHA-256 is {digest.hexdigest()}, not {record.sha256}"
            )
    return Stripped(str(output), n_bytes, digest.hexdigest(), unconverted)
