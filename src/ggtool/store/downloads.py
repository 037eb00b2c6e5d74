"""The files that a `hub` entry has downloaded into the Hugging Face cache. They are listed and removed with it."""

import os
import shutil
from pathlib import Path

from ggtool.store.entries import Entry, entries, repacked_files


def partial_path(blob: Path) -> Path:
    """Return where a blob is kept until its download is complete."""
    return blob.with_name(blob.name + ".ggtool.incomplete")


def _download_notes(entry: Entry) -> list[dict[str, str]]:
    return [note for path in entry.folder.glob("download-*.json") if (note := entry.read_note(path.stem))]


def downloads_of(entry: Entry) -> list[Path]:
    """Return the files that ggtool put in the hub's cache for `entry`, and none that it found there."""
    paths = []
    for note in _download_notes(entry):
        blob = Path(note["blob"])
        snapshots = blob.parent.with_name("snapshots").rglob("*")
        links = [path for path in snapshots if path.is_symlink() and path.readlink().name == blob.name]
        paths += [*links, Path(note["snapshot"]), blob, partial_path(blob)]
    return [path for path in dict.fromkeys(paths) if os.path.lexists(path)]


def served_downloads() -> list[Entry]:
    """Return the `hub` entries that a start needs, because their GGUF files are served as they are.

    Those are the downloads from which no prepared model was made, and any that has a kernel-order copy of its own.
    """
    used_up = {source for entry in entries("models") for source in entry.source.split(" with the head of ")}
    needed, own_files = set(repacked_files().values()), {}
    for entry in entries("hub"):
        note = entry.read_note("downloaded")
        files = {Path(file).resolve() for file in note.get("files", ())}
        own_files[entry] = files | {path.resolve() for path in downloads_of(entry)}
        if note.get("path", "").endswith(".gguf") and entry.source not in used_up:
            needed |= files
    return [entry for entry, files in own_files.items() if any(path.exists() for path in files & needed)]


def remove_downloads(entry: Entry) -> None:
    """Remove the entry's downloads, and any repository left empty, which the hub's client would take for whole."""
    repositories = {Path(note["blob"]).parents[1] for note in _download_notes(entry)}
    for path in downloads_of(entry):
        path.unlink()
    for folder in repositories:
        if all(path.is_dir() for name in ("blobs", "snapshots") for path in (folder / name).rglob("*")):
            shutil.rmtree(folder, ignore_errors=True)
