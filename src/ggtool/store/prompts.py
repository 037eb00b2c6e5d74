"""The files of the prompt cache: each checked when it is read, and all models' within one budget.

A file is written whole under a lock that all processes share, and never changed. Its age is its modification time.
"""

import os
import shutil
import struct
import time
import zlib
from collections.abc import Collection, Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggtool import system
from ggtool.formats.output import free_bytes
from ggtool.store.entries import Entry, entries

Bytes = NDArray[np.uint8]

VERSION = 1
PATIENCE_SECONDS = 10  # for the lock, and for one read or write
_MAGIC = b"ggpc"
_HEAD = struct.Struct("<4sIII")  # magic, version, CRC-32, parts. Then each part's size as a u64, and the parts
_UNFINISHED = "unfinished"
_SUFFIXES = (".page", ".point")
_LEFT_FREE = 256 << 20  # of the disk, for everything else
_SLACK = 16  # eviction frees this share of the budget more than it must, so that it is rare


class _File(NamedTuple):
    path: Path
    n_bytes: int
    used_ns: int


def _head(name: str, parts: Sequence[Bytes]) -> bytes:
    """Return a file's header. The name says what the parts are, so the checksum covers it too."""
    sizes = struct.pack(f"<{len(parts)}Q", *map(len, parts))
    checksum = zlib.crc32(name.encode() + sizes)
    for part in parts:
        checksum = zlib.crc32(part.data, checksum)
    return _HEAD.pack(_MAGIC, VERSION, checksum, len(parts)) + sizes


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _remove(path: Path) -> bool:
    """Remove a file, and return whether it is gone. Windows keeps one that someone is reading."""
    try:
        path.unlink(missing_ok=True)
    except PermissionError:
        return False
    return True


@contextmanager
def locked(entry: Entry) -> Iterator[None]:
    """Hold the lock for adding or removing any model's files. Raises TimeoutError."""
    from filelock import FileLock

    entry.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    with FileLock(entry.folder.parent / "lock", timeout=PATIENCE_SECONDS):
        (entry.folder.parent / _UNFINISHED).unlink(missing_ok=True)  # left by a kill
        yield


class PromptFolder:
    """The cached prompts of one model.

    One thread may call `names` and `read` while another calls the rest. All may raise OSError.
    """

    def __init__(self, entry: Entry, source: str, max_bytes: int) -> None:
        self.path, self.max_bytes = entry.folder, max_bytes
        self._entry, self._source = entry, source
        # The bytes of all models' files, or more: a count spares each write a walk through the folders.
        self._count = self.path.parent / "bytes"
        self._unfinished = self.path.parent / _UNFINISHED

    def names(self, prefix: str) -> set[str]:
        try:
            return {name for name in os.listdir(self.path) if name.startswith(prefix)}  # noqa: PTH208
        except FileNotFoundError:
            return set()

    def read(self, name: str, n_parts: int, first_part_bytes: int) -> list[Bytes] | None:
        """Return a file's parts, or None if it is gone or damaged. A damaged one is removed, to be written again."""
        try:
            with (self.path / name).open("rb") as file:
                head = file.read(_HEAD.size + 8 * n_parts)
                data = np.fromfile(file, np.uint8)
        except FileNotFoundError:
            return None
        with suppress(struct.error):
            parts, rest = [], data
            for size in struct.unpack_from(f"<{n_parts}Q", head, _HEAD.size):
                parts.append(rest[:size])
                rest = rest[size:]
            if not len(rest) and len(parts[0]) == first_part_bytes and head == _head(name, parts):
                return parts
        _remove(self.path / name)
        return None

    def write(self, name: str, parts: Sequence[Bytes], spared: Container[str]) -> None:
        """Add a file, evicting the oldest but those `spared`. A lost file costs little, so none is synced."""
        if (self.path / name).exists():
            return
        head = _head(name, parts)
        n_bytes = len(head) + sum(map(len, parts))
        with locked(self._entry):
            n_used = self._counted()
            if n_used is None or n_used + n_bytes > self._limit(n_used):
                n_used = self._evict(n_bytes, spared)
            self._count.write_bytes(struct.pack("<Q", n_used + n_bytes))
            self.path.mkdir(0o700, exist_ok=True)
            if not self._entry.read_note("about"):
                self._entry.write_note("about", {"source": self._source})
            try:
                with open(self._unfinished, "wb", opener=_private) as file:
                    file.writelines([head, *(part.data for part in parts)])
                system.replace_file(self._unfinished, self.path / name)
            finally:
                self._unfinished.unlink(missing_ok=True)

    def touch(self, names: Collection[str]) -> None:
        now = time.time_ns()
        for name in names:
            with suppress(FileNotFoundError, PermissionError):
                os.utime(self.path / name, ns=(now, now))

    def clear(self, spared: tuple[str, ...]) -> None:
        """Remove every file but those with the prefixes `spared`, waiting for any that another process is reading."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        kept = [name for name in self.names("") if name.endswith(_SUFFIXES) and not name.startswith(spared)]
        while kept := [name for name in kept if not _remove(self.path / name)]:
            if time.monotonic() > deadline:
                raise PermissionError(f"{kept[0]} cannot be removed")
            time.sleep(0.05)

    def tidy(self) -> None:
        """Count and evict at a start, when the budget may be smaller than before and the count may be damaged."""
        with locked(self._entry):
            self.path.parent.chmod(0o700)
            self._count.write_bytes(struct.pack("<Q", self._evict(0, ())))

    def _counted(self) -> int | None:
        try:
            return int(struct.unpack("<Q", self._count.read_bytes())[0])
        except (FileNotFoundError, struct.error):
            return None

    def _limit(self, n_used: int) -> int:
        return min(self.max_bytes, n_used + free_bytes(self.path) - _LEFT_FREE)

    def _files(self) -> Iterator[_File]:
        """Yield the files of every model, and remove any folder that has none."""
        for entry in entries("prompts"):
            paths = [path for path in entry.folder.iterdir() if path.suffix in _SUFFIXES]
            if not paths:
                shutil.rmtree(entry.folder, ignore_errors=True)
            for path in paths:
                with suppress(FileNotFoundError):
                    status = path.stat()
                    yield _File(path, status.st_size, status.st_mtime_ns)

    def _evict(self, n_wanted: int, spared: Container[str]) -> int:
        """Make room, and return the bytes that stay. Among files as old, those furthest into a sequence go first."""
        files = sorted(self._files(), key=lambda file: (-file.used_ns, file.path.name))
        n_used = sum(file.n_bytes for file in files)
        room = self._limit(n_used) - n_wanted
        doomed = [file for file in files if file.path.name not in spared]
        if n_used > room >= n_used - sum(file.n_bytes for file in doomed):
            while doomed and n_used > room - room // _SLACK:
                file = doomed.pop()
                n_used -= file.n_bytes * _remove(file.path)
        if n_wanted and n_used > room:
            raise OSError("the disk is full" if room + n_wanted < self.max_bytes else "--cache-disk is used up")
        return n_used
