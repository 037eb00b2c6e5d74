"""A hub repository at one commit, and a read-only Path into it, so that every reader works on remote files."""

import errno
import io
import os
import stat
from collections.abc import Iterator
from dataclasses import astuple, dataclass, field
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, ClassVar, Self

from ggtool.hub.client import Blob, find_file
from ggtool.hub.remote_file import HubFile
from ggtool.store.entries import Entry

_FIRST_READ_BYTES = 8 << 10  # a header is read a little at a time


@dataclass
class Repository:
    """What is known of a repository at one commit. It is kept in the cache, for when the hub cannot be reached."""

    source: str
    name: str
    commit: str
    listing: list[str] = field(default_factory=list)  # empty unless a folder was asked for
    blobs: dict[str, Blob | None] = field(default_factory=dict)  # None: there is no such file

    @staticmethod
    def entry_of(source: str) -> Entry:
        return Entry.of("hub", f"hub {source}")  # not the id of its conversion

    @staticmethod
    def recall(source: str, name: str) -> "Repository | None":
        if not (note := Repository.entry_of(source).read_note("repository")):
            return None
        blobs = {file: blob and Blob(*blob) for file, blob in note["blobs"].items()}
        return Repository(source, name, note["commit"], note["listing"], blobs)

    def remember(self) -> None:
        entry, blobs = self.entry_of(self.source), {file: blob and astuple(blob) for file, blob in self.blobs.items()}
        with entry.writing(self.source):
            entry.write_note("repository", {"commit": self.commit, "listing": self.listing, "blobs": blobs})

    def file(self, name: str) -> HubFile | None:
        label = f"hf:{self.name}/{name}"
        if not name or (self.listing and name not in self.listing):
            return None
        if name not in self.blobs:
            found = find_file(label, self.name, self.commit, name)
            self.blobs[name] = found[1] if found else None
            self.remember()
        if (blob := self.blobs[name]) is None:
            return None
        return HubFile(label, self.name, self.commit, name, blob, self.entry_of(self.source), self.source)

    def path(self, name: str) -> "HubPath":
        # pathlib makes `parent` and the like from the class alone, so the class carries the repository.
        class PathInRepository(HubPath):
            repository = self

        return PathInRepository(f"hf:{self.name}", name)


class _Reader(io.RawIOBase):
    def __init__(self, file: HubFile) -> None:
        self._file = file
        self._at = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._at = offset + (0, self._at, self._file.blob.n_bytes)[whence]
        return self._at

    def read(self, size: int | None = -1, /) -> bytes:
        rest = range(self._at, self._file.blob.n_bytes)
        span = rest if size is None or size < 0 else rest[:size]
        data = self._file.read(span if span.start or len(span) > _FIRST_READ_BYTES else rest[:_FIRST_READ_BYTES])
        self._at += len(span)
        return data[: len(span)]


if TYPE_CHECKING:
    _ConcretePath = Path
else:
    _ConcretePath = type(Path())  # Python 3.11 cannot subclass Path itself


class HubPath(_ConcretePath):
    """The path hf:OWNER/REPO/FILE. Reading it fetches the bytes that are asked for, once."""

    repository: ClassVar[Repository]

    @property
    def name_in_repository(self) -> str:
        return "/".join(self.parts[2:])

    @property
    def hub_file(self) -> HubFile:
        if file := self.repository.file(self.name_in_repository):
            return file
        raise FileNotFoundError(errno.ENOENT, "no such file", str(self))

    def iterdir(self) -> Iterator[Self]:  # type: ignore[override]
        """Yield the files, less the second copy of the weights that some checkpoints carry."""
        for path in map(PurePosixPath, self.repository.listing):
            if path.parent.parts == self.parts[2:] and not path.name.startswith("consolidated"):
                yield self / path.name

    def glob(self, pattern: str, **_: Any) -> Iterator[Self]:  # type: ignore[override]
        return (path for path in self.iterdir() if path.match(pattern))

    def is_dir(self, **_: Any) -> bool:
        return any(self.iterdir())

    def is_file(self, **_: Any) -> bool:
        name, repository = self.name_in_repository, self.repository
        return name in repository.listing or repository.file(name) is not None

    def exists(self, **_: Any) -> bool:
        return self.is_dir() or self.is_file()

    def stat(self, **_: Any) -> os.stat_result:
        mode, n_bytes = (stat.S_IFDIR, 0) if self.is_dir() else (stat.S_IFREG, self.hub_file.blob.n_bytes)
        return os.stat_result((mode, 0, 0, 1, 0, 0, n_bytes, 0, 0, 0))

    def resolve(self, strict: bool = False) -> Self:
        return self

    def open(  # type: ignore[override]
        self, mode: str = "r", buffering: int = -1, encoding: str | None = None, errors: str | None = None, **_: Any
    ) -> Any:
        reader = _Reader(self.hub_file)
        return reader if mode == "rb" else io.TextIOWrapper(io.BytesIO(reader.read()), encoding, errors)
