"""Which published model a file is. Neither its name nor its header says: Bonsai 2's calls it `Hf`."""

import hashlib
from contextlib import suppress
from pathlib import Path

from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf
from ggtool.formats.tensors import read_chunks
from ggtool.hub import sources
from ggtool.hub.published import PUBLISHED
from ggtool.progress import byte_progress
from ggtool.store.entries import Entry


def _sha256(path: Path) -> str:
    """Hash a file. That takes seconds, so the result is kept for as long as the file stays as it is."""
    status = path.stat()
    entry = Entry.of("hub", repr(("hash", path.resolve(), status.st_size, status.st_mtime_ns)))
    if kept := entry.read_note("hash").get("sha256"):
        return str(kept)
    digest = hashlib.sha256()
    with byte_progress(f"recognising {path.name}", status.st_size) as advance:
        for chunk in read_chunks(path, 0, status.st_size):
            digest.update(chunk)
            advance(len(chunk))
    with suppress(OSError, GgtoolError), entry.writing(f"the hash of {path}"):  # without it, a start is only slower
        entry.write_note("hash", {"sha256": digest.hexdigest()})
    return digest.hexdigest()


def recognise_remote(source: str) -> str | None:
    """Return the short name of the model in whose makers' repository `source` lies."""
    repository = sources.repository_of(source).lower() if source.startswith(sources.PREFIX) else None
    return next((name for name, model in PUBLISHED.items() if model.repository.lower() == repository), None)


def recognise(source: str, file: Gguf) -> str | None:
    """Return the short name of the model that `file` was prepared from, which was `source`.

    A source on the hub is known by its repository, a graft of ours by the hash that it records, and any other local
    file by its own hash, which is taken only if it has the size of a published one.
    """
    if name := recognise_remote(source := sources.spelt_out(source)):
        return name
    path = None if source.startswith(sources.PREFIX) else sources.locate(source)
    for name, model in PUBLISHED.items():
        hashes = {blob.n_bytes: blob.etag for blob in (model.blob, *model.other_blobs)}
        if file.metadata.optional("graft.trunk.sha256", str) in hashes.values():
            return name
        if path and path.is_file() and (expected := hashes.get(path.stat().st_size)) and _sha256(path) == expected:
            return name
    return None
