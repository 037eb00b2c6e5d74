"""Importance matrices, as `llama-imatrix` writes them: the mean square of each input of each matrix."""

import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import MAX_ENTRIES, MAX_HEADER_BYTES, read_gguf
from ggtool.formats.metadata import Value, string, u32
from ggtool.formats.sniff import first_bytes
from ggtool.rewrite.source import Source
from ggtool.weights.codecs import Floats, read_floats

KEY_PREFIX = "quantize.imatrix."
_SUMS = ".in_sum2"
# A column that was silent on the calibration text may not be on another, so none is free.
_FLOOR = 1e-4


@dataclass(frozen=True)
class Importance:
    columns: dict[str, Floats]  # by tensor name; each has a mean of about 1
    keys: dict[str, Value]  # the record in a quantized file, under llama.cpp's names


def _read_gguf_sums(path: Path) -> dict[str, Floats]:
    """Beside each `NAME.in_sum2` is `NAME.counts`, which only scales it."""
    tensors = read_gguf(path).tensors.values()
    return {each.name.removesuffix(_SUMS): read_floats(each).ravel() for each in tensors if each.name.endswith(_SUMS)}


def _read_legacy_sums(path: Path) -> dict[str, Floats]:
    """A count of entries, and for each: name length, name, number of calls, number of floats, the floats."""
    with path.open("rb") as file:
        data = file.read(MAX_HEADER_BYTES)
    try:
        (n_entries,), at, sums = struct.unpack_from("<I", data), 4, {}
        for _ in range(n_entries if n_entries <= MAX_ENTRIES else 0):
            (name_bytes,) = struct.unpack_from("<I", data, at)
            name, _, n_columns = struct.unpack_from(f"<{name_bytes}sII", data, at + 4)
            sums[name.decode()] = np.frombuffer(data, np.float32, n_columns, at + 12 + name_bytes)
            at += 12 + name_bytes + 4 * n_columns
    except (struct.error, ValueError):
        return {}
    return sums


def read_importance(path: Path, source: Source) -> Importance:
    """The entries for the tensors of `source`. One that is all zeros was never reached, and is left out."""
    sums = _read_gguf_sums(path) if first_bytes(path).startswith(b"GGUF") else _read_legacy_sums(path)
    if not sums:
        raise GgtoolError(f"{path}: not an importance matrix as llama-imatrix writes them, or it is cut short")
    columns = {}
    for tensor in source.tensors:
        if (found := sums.get(tensor.name)) is None:
            continue
        if len(found) != tensor.n_columns:
            raise GgtoolError(
                f"{path}: it was made for another model: it has {len(found)} columns for {tensor.name}, "
                f"which has {tensor.n_columns}"
            )
        if not (np.isfinite(found) & (found >= 0)).all():
            raise GgtoolError(f"{path}: the entry for {tensor.name} holds NaN, infinity or a negative number")
        if mean := found.mean(dtype=np.float64):
            columns[tensor.name] = (found / mean + _FLOOR).astype(np.float32)
    if not columns:
        raise GgtoolError(f"{path}: it was made for another model: it names no tensor of {source.metadata.origin}")
    name = path.name.encode(errors="replace").decode()
    return Importance(columns, {KEY_PREFIX + "file": string(name), KEY_PREFIX + "entries_count": u32(len(columns))})
