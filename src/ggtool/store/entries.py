"""The cache folder: one folder, KIND/KEY, for each thing that can be fetched or made again."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from ggtool import system
from ggtool.errors import GgtoolError
from ggtool.formats.output import PART_PATTERN, whole_or_nothing

log = logging.getLogger(__name__)

Kind = Literal["hub", "models", "repacked", "prompts", "training", "kernels"]
KINDS: tuple[Kind, ...] = get_args(Kind)
NOTE_VERSION = 1


@contextmanager
def exclusive(name: str, label: str, wait: bool = True) -> Iterator[None]:
    """Hold a lock among processes, which ends with its holder. Without `wait`, a held one raises TimeoutError."""
    from filelock import FileLock

    lock = FileLock(system.cache_folder() / "locks" / name)
    try:
        lock.acquire(timeout=1 if wait else 0)
    except TimeoutError:
        if not wait:
            raise
        log.info("waiting for another ggtool to finish with %s", label)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@dataclass(frozen=True)
class Entry:
    """One folder of the cache. Its files appear whole and are never changed, so reading them takes no lock."""

    kind: Kind
    key: str

    @staticmethod
    def of(kind: Kind, identity: str) -> "Entry":
        return Entry(kind, hashlib.sha256(os.fsencode(identity)).hexdigest()[:16])

    @property
    def folder(self) -> Path:
        return system.cache_folder() / self.kind / ("" if self == KERNELS else self.key)

    @property
    def source(self) -> str:
        """Return what the entry was made from, in words. Entries of version 0.1 have only their model's name."""
        if self == KERNELS:
            return "compiled GPU kernels, and their timings"
        names = (path.stem for path in self.folder.glob("*.gguf"))
        return str(self.read_note("about").get("source") or next(names, ""))

    def locked(self, label: str, wait: bool = True) -> AbstractContextManager[None]:
        return exclusive(f"{self.kind}-{self.key}", label, wait)

    @contextmanager
    def writing(self, source: str, wait: bool = True) -> Iterator[None]:
        """Lock the entry for writing. Another process may have just done the work, so look again before doing it."""
        with self.locked(source, wait):
            self.folder.mkdir(parents=True, exist_ok=True)
            for left_by_a_kill in self.folder.glob(PART_PATTERN):
                left_by_a_kill.unlink()
            if not self.read_note("about"):
                self.write_note("about", {"source": source})
            yield

    def read_note(self, name: str) -> dict[str, Any]:
        """Read a small JSON document. One that is missing, damaged or of another version reads as empty."""
        try:
            note = json.loads((self.folder / f"{name}.json").read_bytes())
        except (OSError, ValueError):
            return {}
        return note if isinstance(note, dict) and note.pop("version", None) == NOTE_VERSION else {}

    def write_note(self, name: str, note: dict[str, Any]) -> None:
        data = json.dumps({"version": NOTE_VERSION} | note).encode()
        with whole_or_nothing(self.folder / f"{name}.json", len(data), ()) as file:
            file.write(data)


KERNELS = Entry("kernels", "kernels")  # the one entry of its kind, whose files lie in the kind's own folder


def kernel_files() -> list[Path]:
    """List the back ends' files, whose names end in a hash. Other names are ignored, as in `entries`."""
    return [path for path in KERNELS.folder.glob("*") if re.search(r"[0-9a-f]{16}\.(cubin|json)$", path.name)]


def keep_kernel_file(path: Path, data: bytes) -> None:
    """Write one of `kernel_files`. It only saves time, so a failure is ignored."""
    with suppress(OSError, GgtoolError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with whole_or_nothing(path, len(data), []) as file:
            file.write(data)


def entries(kind: Kind) -> list[Entry]:
    """List the entries of one kind. Other names are ignored, since the folder may hold a user's own files."""
    if kind == "kernels":
        return [KERNELS] if kernel_files() else []
    folders = (system.cache_folder() / kind).glob("*")
    return [Entry(kind, path.name) for path in folders if re.fullmatch(r"[0-9a-f]{16}", path.name) and path.is_dir()]


def repacked_files() -> dict[Entry, Path]:
    """Return the model file that each `repacked` entry is a copy of."""
    notes = {entry: entry.read_note("index").get("path") for entry in entries("repacked")}
    return {entry: Path(path) for entry, path in notes.items() if isinstance(path, str)}


def orphans(going: Container[Path] = ()) -> list[Entry]:
    """Return the `repacked` entries whose model file is gone, or among those `going`."""
    return [entry for entry, path in repacked_files().items() if path in going or not path.exists()]
