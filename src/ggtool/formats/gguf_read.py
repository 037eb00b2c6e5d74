"""Parse GGUF v2 and v3 headers. Nothing is allocated before it is known to fit in the file."""

import re
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from ggtool.errors import GgtoolError
from ggtool.formats.gguf_dialects import keys_from_ollama, legacy_tensors, names_from_ollama
from ggtool.formats.metadata import STRUCT_CODES, Metadata, Value, ValueType, string
from ggtool.formats.sniff import first_bytes, is_safetensors
from ggtool.formats.tensors import StoredTensor, type_by_id
from ggtool.rounding import round_up

MAX_HEADER_BYTES = 256 << 20  # a 248,320-token vocabulary takes 11 MB
MAX_ENTRIES = 1 << 16  # keys, and tensors
MAX_DIMENSIONS = 4
MAX_ARRAY_DEPTH = 4
_MAX_READ_AHEAD = 2 << 20
_SHARD_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


@dataclass(frozen=True)
class Gguf:
    """A model's header. For a split model, `paths` are the shards and the sizes are the first one's."""

    paths: tuple[Path, ...]
    version: int
    metadata: Metadata
    tensors: dict[str, StoredTensor]
    header_bytes: int
    file_bytes: int

    @property
    def path(self) -> Path:
        return self.paths[0]

    @property
    def data_start(self) -> int:
        return round_up(self.header_bytes, alignment_of(self.metadata))


def alignment_of(metadata: Metadata) -> int:
    alignment = metadata.get("general.alignment", int, 32)
    if not 0 < alignment <= 1 << 24 or alignment & (alignment - 1):
        raise metadata.error(f"general.alignment is {alignment}; it must be a power of two, up to 2^24")
    return alignment


class Cursor:
    """Reads a header front to back. `part` names what is being read, for errors.

    A header does not state its length, and the file may be remote. So `data`, the bytes read so far,
    grows by half, up to a limit, when it runs out: few reads, and little past the header.
    """

    def __init__(self, file: BinaryIO, file_bytes: int, origin: str) -> None:
        self.file = file
        self.file_bytes = file_bytes
        self.data = bytearray()
        self.origin = origin
        self.at = 0
        self.part = "the header"

    def error(self, problem: str) -> GgtoolError:
        return GgtoolError(f"{self.origin}: {problem}")

    def require(self, n_bytes: int) -> None:
        end, n_held = self.at + n_bytes, len(self.data)
        if end <= n_held:
            return
        if end > self.file_bytes:
            raise self.error(
                f"the file is cut short or corrupt: {self.part} runs past its end at {self.file_bytes:,} bytes"
            )
        if end > MAX_HEADER_BYTES:
            raise self.error(f"{self.part} runs past the {MAX_HEADER_BYTES >> 20} MiB limit for a header")
        ahead = n_held + min(n_held // 2, _MAX_READ_AHEAD)
        self.data += self.file.read(min(max(end, ahead), MAX_HEADER_BYTES) - n_held)
        if end > len(self.data):
            raise self.error("the file shrank while it was being read")

    def skip(self, n_bytes: int) -> int:
        """Step over `n_bytes` and return where they start."""
        self.require(n_bytes)
        self.at += n_bytes
        return self.at - n_bytes

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack_from(layout, self.data, self.skip(struct.calcsize(layout)))

    def name(self) -> str:
        start = self.skip(*self.unpack("<Q"))
        try:
            name = self.data[start : self.at].decode()
        except UnicodeDecodeError:
            name = "\0"
        if not name.isprintable() or len(name) > 1024:
            raise self.error(f"the file is corrupt: {self.part} has a name that is not text")
        return name

    def value_type(self) -> ValueType:
        (number,) = self.unpack("<I")
        if number > max(ValueType):
            raise self.error(f"{self.part} has the unknown value type {number}")
        return ValueType(number)

    def skip_values(self, kind: ValueType, count: int, depth: int = 0) -> None:
        if kind in STRUCT_CODES:
            self.skip(count * struct.calcsize(STRUCT_CODES[kind]))
            return
        self.require(count * 8)
        if kind == ValueType.STRING:
            # The hot loop: half a million strings in a large vocabulary.
            length_at, data, at = struct.Struct("<Q").unpack_from, self.data, self.at
            last = len(data) - 8
            for _ in range(count):
                if at > last:
                    self.require(at + 8 - self.at)
                    last = len(data) - 8
                at += 8 + length_at(data, at)[0]
            self.skip(at - self.at)
        elif depth == MAX_ARRAY_DEPTH:
            raise self.error(f"{self.part} nests arrays more than {MAX_ARRAY_DEPTH} deep")
        else:
            for _ in range(count):
                self.skip_values(self.value_type(), self.unpack("<Q")[0], depth + 1)

    def entry(self) -> tuple[str, Value]:
        self.part = "a metadata key"
        key = self.name()
        self.part = f"metadata key {key}"
        kind, start = self.value_type(), self.at
        self.skip_values(kind, 1)
        return key, Value(kind, bytes(self.data[start : self.at]))

    def tensor(self, path: Path) -> StoredTensor:
        """Read the next entry of the tensor table. Its offset still counts from the start of the data."""
        self.part = "the tensor table"
        name = self.name()
        (n_dimensions,) = self.unpack("<I")
        if n_dimensions > MAX_DIMENSIONS:
            raise self.error(f"tensor {name} has {n_dimensions} dimensions; GGUF allows {MAX_DIMENSIONS}")
        *sizes, type_id, offset = self.unpack(f"<{n_dimensions}QIQ")
        kind = type_by_id(type_id)
        if kind is None:
            raise self.error(f"tensor {name} has the unknown type {type_id}")
        tensor = StoredTensor(name, tuple(reversed(sizes)), kind, path, offset)
        if 0 in sizes:
            raise self.error(f"tensor {name} has the empty shape {list(tensor.shape)}")
        if tensor.n_columns % kind.block_weights:
            raise self.error(
                f"tensor {name} has rows of {tensor.n_columns}, but {kind.name} needs "
                f"a multiple of {kind.block_weights}"
            )
        return tensor


def _parse(cursor: Cursor, path: Path, header_only: bool) -> Gguf:
    _, version, n_tensors, n_keys = cursor.unpack("<4sIQQ")
    if version in (2 << 24, 3 << 24):
        raise cursor.error("this GGUF is big-endian; only little-endian files are read")
    if version not in (2, 3):
        raise cursor.error(f"GGUF version {version} is not supported; versions 2 and 3 are")
    cursor.part = f"a header of {n_keys:,} keys and {n_tensors:,} tensors"
    cursor.require(13 * n_keys + 24 * n_tensors)  # their smallest encodings
    if max(n_keys, n_tensors) > MAX_ENTRIES:
        raise cursor.error(f"{cursor.part} is past the limit of {MAX_ENTRIES:,} each")

    values: dict[str, Value] = {}
    for _ in range(n_keys):
        key, value = cursor.entry()
        if key in values:
            raise cursor.error(f"metadata key {key} appears twice")
        values[key] = value
    table = [cursor.tensor(path) for _ in range(n_tensors)]

    model = Gguf((path,), version, Metadata(str(path), values), {}, cursor.at, cursor.file_bytes)
    data_start = model.data_start
    for tensor in table:
        if tensor.name in model.tensors:
            raise cursor.error(f"tensor {tensor.name} appears twice")
        model.tensors[tensor.name] = replace(tensor, offset=data_start + tensor.offset)
    model.tensors.update(legacy_tensors(model.tensors.values(), model.file_bytes, alignment_of(model.metadata)))
    _check_extents(model, header_only)
    return model


def _check_extents(model: Gguf, header_only: bool) -> None:
    """Check that every tensor is aligned, and ends before the next one and within the file."""
    error, alignment = model.metadata.error, alignment_of(model.metadata)
    ordered = sorted(model.tensors.values(), key=lambda tensor: tensor.offset)
    for tensor, following in zip(ordered, [*ordered[1:], None], strict=False):
        if tensor.offset % alignment:
            raise error(f"tensor {tensor.name} is at an offset that is no multiple of {alignment}")
        limit = following.offset if following else model.file_bytes
        if tensor.offset + tensor.n_bytes <= limit or (header_only and not following):
            continue
        if following:
            raise error(f"tensor {tensor.name} overlaps {following.name}: its shape or type is wrong")
        raise error(
            f"the file is cut short: it has {model.file_bytes:,} bytes, and its tensors need "
            f"{tensor.offset + tensor.n_bytes:,}; download it again"
        )


def _read_one(path: Path, header_only: bool) -> Gguf:
    start = first_bytes(path)
    if not b"GGUF".startswith(start[:4]):
        if is_safetensors(path):
            raise GgtoolError(f"{path}: not a GGUF file; `ggtool quantize` converts a Hugging Face folder")
        raise GgtoolError(f"{path}: not a GGUF file (it starts with {start[:8]!r})")
    with path.open("rb") as file:
        return _parse(Cursor(file, path.stat().st_size, str(path)), path, header_only)


def shard_paths(path: Path) -> list[Path]:
    """Return the files that a model's name calls for: itself, or all its shards."""
    if not (match := _SHARD_NAME.fullmatch(path.name)):
        return [path]
    return [path.with_name(f"{match[1]}-{index + 1:05}-of-{match[2]}.gguf") for index in range(int(match[2]))]


def read_gguf(path: Path, header_only: bool = False) -> Gguf:
    """Read the header of a GGUF file, or of all its shards given any one of them.

    With `header_only`, the file may end before its tensors do. One of Ollama's is seen as the plain file.
    """
    model = _read_shards(path, header_only)
    if model.metadata.values.get("general.architecture") != string("qwen35"):
        return model
    tensors = {new: replace(model.tensors[old], name=new) for old, new in names_from_ollama(model.tensors).items()}
    return replace(model, metadata=replace(model.metadata, values=keys_from_ollama(model.metadata)), tensors=tensors)


def _read_shards(path: Path, header_only: bool) -> Gguf:
    named = _read_one(path, header_only)
    n_shards = named.metadata.get("split.count", int, 0)
    if n_shards <= 1:
        return named
    if len(paths := shard_paths(path)) != n_shards:
        raise GgtoolError(
            f"{path}: is one of {n_shards} shards, which must be named like NAME-00001-of-{n_shards:05}.gguf"
        )
    shards: list[Gguf] = []
    tensors: dict[str, StoredTensor] = {}
    for index, shard_path in enumerate(paths):
        if not shard_path.exists():
            raise GgtoolError(f"{shard_path}: shard {index + 1} of {n_shards} is missing")
        shard = named if shard_path == path else _read_one(shard_path, header_only)
        if shard.metadata.get("split.no", int) != index or shard.tensors.keys() & tensors.keys():
            raise GgtoolError(f"{shard_path}: does not hold shard {index + 1} of this model")
        shards.append(shard)
        tensors |= shard.tensors
    first = shards[0]
    n_declared = first.metadata.get("split.tensors.count", int, len(tensors))
    if n_declared != len(tensors):
        raise first.metadata.error(f"the shards hold {len(tensors)} tensors, not the {n_declared} declared")
    values = {key: value for key, value in first.metadata.values.items() if not key.startswith("split.")}
    return replace(
        first,
        paths=tuple(shard.path for shard in shards),
        metadata=replace(first.metadata, values=values),
        tensors=tensors,
    )
