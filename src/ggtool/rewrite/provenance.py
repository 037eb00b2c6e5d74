"""The `graft.*` keys: where a head came from, what it was trained for, and all that it takes to get the trunk back."""

import io
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from ggtool.formats.gguf_read import Cursor
from ggtool.formats.metadata import Metadata, Value, ValueType, string, u32
from ggtool.formats.tensors import TensorSpec

VERSION = 1
TRAINED_FOR_VERSION = 1
_ORIGIN_KEYS = ("graft.donor.name", "bonsai.mtp.source", "opencoti.mtp.source")  # ours, then other tools'


@dataclass(frozen=True)
class TrunkRecord:
    sha256: str
    types: str  # from `count_types`; it changes when the grafted file is converted
    data_bytes: int  # from the start of the trunk's data to the end of its file
    padding: bytes  # between its header and its data, less trailing zeros
    replaced: dict[str, Value]  # its own values of the keys that the graft overwrote
    added: list[str]  # the keys that it did not have

    def encode(self) -> dict[str, Value]:
        replaced = b"".join(value.encode(key) for key, value in self.replaced.items())
        return {
            "graft.version": u32(VERSION),
            "graft.trunk.sha256": string(self.sha256),
            "graft.trunk.types": string(self.types),
            "graft.trunk.data_bytes": Value.of(ValueType.U64, self.data_bytes),
            # Hex, because llama.cpp's Python tools drop or refuse empty arrays.
            "graft.trunk.padding": string(self.padding.hex()),
            "graft.trunk.replaced": string(replaced.hex()),
            "graft.trunk.added": Value.array(ValueType.STRING, self.added),
        }


@dataclass(frozen=True)
class TrainedFor:
    """The trunk that `train-head` fitted a head to. The record goes wherever the head does."""

    name: str
    sha256: str  # as in TrunkRecord

    def encode(self) -> dict[str, Value]:
        return {
            "graft.trained_for.version": u32(TRAINED_FOR_VERSION),
            "graft.trained_for.name": string(self.name),
            "graft.trained_for.sha256": string(self.sha256),
        }


def read_trained_for(metadata: Metadata) -> TrainedFor | None:
    """Read the trained-for record. It only serves a warning, so one of another version is passed over."""
    if metadata.optional("graft.trained_for.version", int) != TRAINED_FOR_VERSION:
        return None
    return TrainedFor(metadata.get("graft.trained_for.name", str), metadata.get("graft.trained_for.sha256", str))


def count_types(tensors: Iterable[TensorSpec]) -> str:
    counts = Counter(tensor.type.name for tensor in tensors)
    return ",".join(f"{name}:{count}" for name, count in sorted(counts.items()))


def head_origin(metadata: Metadata) -> str | None:
    return next((str(metadata.values[key].decode()) for key in _ORIGIN_KEYS if key in metadata), None)


def is_provenance(key: str) -> bool:
    """Whether a graft wrote `key`, ours or another tool's."""
    return key.startswith("graft.") or key in _ORIGIN_KEYS


def _read_hex(metadata: Metadata, key: str) -> bytes:
    try:
        return bytes.fromhex(metadata.get(key, str))
    except ValueError:
        raise metadata.error(f"metadata key {key} is corrupt") from None


def read_record(metadata: Metadata) -> TrunkRecord | None:
    """Read the graft record, or return None if ggtool did not graft this file."""
    version = metadata.optional("graft.version", int)
    if version is None:
        return None
    if version != VERSION:
        raise metadata.error(f"its graft record has version {version}; this ggtool reads version {VERSION}")
    entries, replaced = _read_hex(metadata, "graft.trunk.replaced"), []
    cursor = Cursor(io.BytesIO(entries), len(entries), metadata.origin)
    while cursor.at < len(entries):
        replaced.append(cursor.entry())
    return TrunkRecord(
        metadata.get("graft.trunk.sha256", str),
        metadata.get("graft.trunk.types", str),
        metadata.get("graft.trunk.data_bytes", int),
        _read_hex(metadata, "graft.trunk.padding"),
        dict(replaced),
        metadata.get_list("graft.trunk.added", str),
    )
