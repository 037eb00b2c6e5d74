"""A model file's matrices in the order that kernels read, kept on disk so that a start only maps them.

An entry belongs to one file and one layout. `STAMP-RANDOM.panels` holds the matrices end to end, each on a page
boundary, and the note `index` says where. The stamp covers the layout's version and the file's size and times,
so an entry that is out of date is never read, and the next write replaces it. Nor is one that has been
altered: the index holds the size and times that the panels were left with, and a checksum of itself.
"""

import hashlib
import json
import math
import secrets
import threading
from collections import defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ggtool import _native, system
from ggtool.backends.panels import PanelLayout, Panels, row_runs
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf
from ggtool.formats.output import remove_folder, whole_or_nothing
from ggtool.formats.tensors import RUNNABLE_TYPES, StoredTensor
from ggtool.progress import byte_progress
from ggtool.rounding import round_up
from ggtool.store.entries import Entry, orphans
from ggtool.weights.architecture import is_matrix

_PAGE_BYTES = 4096


def _entry(path: Path, layout: PanelLayout) -> Entry:
    return Entry.of("repacked", f"{layout.name} {path.resolve()}")


def _stamp(path: Path, layout: PanelLayout) -> str:
    """Hash a layout's version and a file's size and times, with the change time, which no copy carries over."""
    status = path.stat()
    facts = (layout.version, status.st_size, status.st_mtime_ns, system.change_time_ns(path))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _seal(index: dict[str, object]) -> str:
    return hashlib.sha256(json.dumps({key: index[key] for key in index if key != "seal"}).encode()).hexdigest()[:16]


def _read_index(entry: Entry) -> dict[str, Any]:
    index = entry.read_note("index")
    return index if index.get("seal") == _seal(index) else {}


def _key(tensor: StoredTensor) -> str:
    return f"{tensor.type.name} {tensor.n_rows}x{tensor.n_columns} at {tensor.offset}"


def _padded_bytes(tensor: StoredTensor, layout: PanelLayout) -> int:
    return round_up(math.prod(layout.shape(tensor)), _PAGE_BYTES)


def _matrices(model: Gguf, layout: PanelLayout) -> dict[Path, list[StoredTensor]]:
    """Return the matrices of each shard, in the types that the layout holds."""
    matrices = defaultdict(list)
    for tensor in layout.retyped(model).tensors.values():
        if is_matrix(tensor) and tensor.type in RUNNABLE_TYPES:
            matrices[tensor.path].append(tensor)
    return matrices


def _open(path: Path, layout: PanelLayout) -> tuple[Panels, dict[str, int]] | None:
    """Map an entry, and return its bytes and each matrix's offset, or None if it is missing or out of date."""
    entry = _entry(path, layout)
    with suppress(OSError):
        if (index := _read_index(entry)) and index["stamp"] == _stamp(path, layout):
            for data in entry.folder.glob(f"{index['stamp']}*.panels"):
                if _stamp(data, layout) == index["own_stamp"]:
                    return np.frombuffer(system.map_for_reading(data), np.uint8), index["offsets"]
    return None


class RepackCache:
    """Finds matrices in the entries of some layouts. It maps their files, and takes no memory until they are read."""

    def __init__(self, *layouts: PanelLayout) -> None:
        self._layouts = layouts
        self._open = cache(_open)
        self._found: list[Panels] = []

    def find(self, tensor: StoredTensor) -> Panels | None:
        """Return a matrix's panels, read-only, if an entry holds it in its type."""
        for layout in self._layouts:
            if (opened := self._open(tensor.path, layout)) and (start := opened[1].get(_key(tensor))) is not None:
                shape = layout.shape(tensor)
                self._found.append(opened[0][start : start + math.prod(shape)])
                return self._found[-1].reshape(shape)
        return None

    def page_in(self) -> None:
        """Read what has been found into memory, in the background: a pass can run meanwhile, only more slowly."""

        def touch_each_page(matrices: list[Panels]) -> None:
            for matrix in matrices:
                matrix[::_PAGE_BYTES].max()

        if self._found:
            threading.Thread(target=touch_each_page, args=(self._found,), name="page-in", daemon=True).start()
            self._found = []


def repacked_bytes(model: Gguf, layout: PanelLayout) -> int:
    return sum(_padded_bytes(tensor, layout) for tensors in _matrices(model, layout).values() for tensor in tensors)


def is_repacked(model: Gguf, layout: PanelLayout) -> bool:
    return all(_open(path, layout) for path in _matrices(model, layout))


def _write_shard(path: Path, tensors: list[StoredTensor], layout: PanelLayout, executor: _native.Executor) -> None:
    entry, stamp, offsets = _entry(path, layout), _stamp(path, layout), {}
    n_bytes = sum(_padded_bytes(tensor, layout) for tensor in tensors)
    for outdated in entry.folder.glob("*.panels"):
        with suppress(PermissionError):  # Windows keeps a file that a server has mapped, and its name
            outdated.unlink()
    data = entry.folder / f"{stamp}-{secrets.token_hex(4)}.panels"
    with (
        whole_or_nothing(data, n_bytes, ()) as file,
        byte_progress(f"repacking {path.name}", n_bytes) as advance,
    ):
        for tensor in tensors:
            offsets[_key(tensor)] = file.tell()
            for rows in row_runs(tensor):
                advance(file.write(layout.repack(executor, tensor, rows).data))
            advance(file.write(bytes(-file.tell() % _PAGE_BYTES)))
        if _stamp(path, layout) != stamp:
            raise GgtoolError(f"{path}: the file changed while it was being read")
    own_stamp = _stamp(data, layout)
    index: dict[str, object] = {"path": str(path.resolve()), "stamp": stamp, "own_stamp": own_stamp, "offsets": offsets}
    entry.write_note("index", index | {"seal": _seal(index)})


def write_repacked(model: Gguf, layout: PanelLayout) -> None:
    """Write a model's matrices to the cache in a layout, unless they are there already, and remove orphaned entries."""
    for orphan in orphans():
        with suppress(OSError), orphan.locked(orphan.key, wait=False):  # being written, or mapped
            remove_folder(orphan.folder)
    executor = _native.Executor(system.physical_cores(), _native.instruction_sets()[0])
    for path, tensors in _matrices(model, layout).items():
        with _entry(path, layout).writing(f"{path.absolute()}, for the {layout.name}"):
            if not _open(path, layout):
                _write_shard(path, tensors, layout, executor)
