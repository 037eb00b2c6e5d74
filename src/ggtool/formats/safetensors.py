"""Locate the tensors of safetensors files.

The safetensors package hands NumPy no BF16 and reads whole tensors, so only the header is read here.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from annotated_types import Interval, MaxLen
from pydantic import BaseModel

from ggtool.errors import GgtoolError
from ggtool.formats.json_file import check_json, parse_json, read_json
from ggtool.formats.sniff import first_bytes
from ggtool.formats.tensors import FLOAT_TYPES, INDEX_TYPES, StoredTensor, read_exactly

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
INDEX_NAME = "model.safetensors.index.json"
_TYPES = {kind.name: kind for kind in (*FLOAT_TYPES, *INDEX_TYPES)}
_Size = Annotated[int, Interval(ge=0, lt=1 << 64)]


class _Entry(BaseModel):
    dtype: str
    shape: Annotated[tuple[_Size, ...], MaxLen(64)]  # NumPy's limit
    data_offsets: tuple[_Size, _Size]


class _Index(BaseModel):
    weight_map: dict[str, Annotated[str, MaxLen(255)]]


@dataclass(frozen=True)
class Safetensors:
    """The tensors of a checkpoint. Those in `tensors` are F32, F16 or BF16, and so can be read as weights."""

    paths: tuple[Path, ...]
    tensors: dict[str, StoredTensor]
    unreadable: dict[str, str]  # the type of each of the others
    integers: dict[str, StoredTensor]  # those of the others that are I64 or I32


def _read_one(path: Path) -> Safetensors:
    start, file_bytes = first_bytes(path), path.stat().st_size
    header_bytes = int.from_bytes(start[:8], "little")
    if start[8:9] not in (b"{", b"") or header_bytes > MAX_HEADER_BYTES:
        raise GgtoolError(f"{path}: not a safetensors file (it starts with {start[:9]!r})")
    data_start = 8 + header_bytes
    if data_start > file_bytes:
        raise GgtoolError(f"{path}: the file is cut short: its header runs past its end at {file_bytes:,} bytes")
    header = parse_json(read_exactly(path, 8, header_bytes), path, dict[str, Any])
    header.pop("__metadata__", None)

    found = Safetensors((path,), {}, {}, {})
    entries = check_json(header, path, dict[str, _Entry])
    previous_end = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        begin, end = entry.data_offsets
        if not previous_end <= begin <= end:
            raise GgtoolError(f"{path}: tensor {name} overlaps another")
        if data_start + end > file_bytes:
            raise GgtoolError(
                f"{path}: the file is cut short: tensor {name} ends at byte {data_start + end:,} "
                f"of {file_bytes:,}; download it again"
            )
        previous_end = end
        if (kind := _TYPES.get(entry.dtype)) not in FLOAT_TYPES:
            found.unreadable[name] = entry.dtype
        if kind is None:
            continue
        tensor = StoredTensor(name, entry.shape, kind, path, data_start + begin)
        if tensor.n_bytes != end - begin:
            raise GgtoolError(
                f"{path}: tensor {name} of shape {list(entry.shape)} needs {tensor.n_bytes:,} bytes, "
                f"but has {end - begin:,}"
            )
        (found.tensors if kind in FLOAT_TYPES else found.integers)[name] = tensor
    return found


def safetensors_paths(path: Path, keyword: str = "") -> list[Path]:
    """Return the shards that `read_safetensors` reads."""
    index = path / INDEX_NAME if path.is_dir() else path
    if path.is_dir() and not index.exists():
        paths = sorted(path.glob("*.safetensors"))
        if not paths:
            raise GgtoolError(f"{path}: the folder holds no .safetensors file")
        return paths
    if index.suffix != ".json":
        return [path]
    weight_map = read_json(index, _Index).weight_map
    shards = sorted({shard for name, shard in weight_map.items() if keyword in name} or set(weight_map.values()))
    for shard in shards:
        if Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise GgtoolError(f"{index}: the shard {shard} lies outside the folder")
        if not (index.parent / shard).exists():
            raise GgtoolError(f"{index.parent / shard}: this shard is missing")
    return [index.parent / shard for shard in shards]


def read_safetensors(path: Path, keyword: str = "") -> Safetensors:
    """Read a file, an index or a folder. If some tensor names hold `keyword`, only their shards are needed."""
    paths = safetensors_paths(path, keyword)
    joined = Safetensors((*paths, path), {}, {}, {})
    for shard in map(_read_one, paths):
        for name in shard.tensors.keys() & joined.tensors.keys():
            raise GgtoolError(f"{shard.paths[0]}: tensor {name} is also in {joined.tensors[name].path.name}")
        joined.tensors.update(shard.tensors)
        joined.unreadable.update(shard.unreadable)
        joined.integers.update(shard.integers)
    return joined
