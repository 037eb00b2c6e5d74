"""Recognises published models. Neither a file's name nor its header tells: Bonsai 2's calls it `Hf`."""

import hashlib
import logging
import re
from contextlib import suppress
from pathlib import Path

from ggtool import system
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf
from ggtool.formats.tensors import read_chunks
from ggtool.hub import sources
from ggtool.hub.published import PUBLISHED
from ggtool.progress import byte_progress, log_once
from ggtool.store.entries import Entry
from ggtool.weights.architecture import count_trunk_layers
from ggtool.weights.rotation import PREFIX as ROTATION_PREFIX

log = logging.getLogger(__name__)

BONSAI_SHAPE = ("qwen35", 64, 5120)  # architecture, layers and width
_PUBLISHED_NAME = re.compile(r"Ternary-Bonsai-2(\.5)?-27B-(PTQ1_0|PQ2_0|Q2_0)(-mtp)?\.gguf", re.IGNORECASE)
_OTHER_BYTES = (
    "%s has the name and size of a published file, but its SHA-256 is %s and not %s. If the download is damaged, "
    "fetch it again from %s; if it is a model of your own, rename it"
)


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


def recognise_by_hash(path: Path) -> str | None:
    """Return the short name of a local file. It is hashed only if it has the size of a published one."""
    for name, model in PUBLISHED.items() if path.is_file() else ():
        if expected := {blob.n_bytes: blob.etag for blob in (model.blob, *model.other_blobs)}.get(path.stat().st_size):
            if (found := _sha256(path)) == expected:
                return name
            if _PUBLISHED_NAME.fullmatch(path.name):
                log_once(log.warning, _OTHER_BYTES, path, found, expected, model.repository)
    return None


def recognise(source: str, file: Gguf) -> str | None:
    """Return the short name of the model that `file` was prepared from, which was `source`.

    A source on the hub is known by its repository, a graft of ours by the hash that it records, and any other local
    file by its own hash.
    """
    if name := recognise_remote(source := sources.spelt_out(source)):
        return name
    trunk_hash = file.metadata.optional("graft.trunk.sha256", str)
    for name, model in PUBLISHED.items():
        if any(blob.etag == trunk_hash for blob in (model.blob, *model.other_blobs)):
            return name
    return None if source.startswith(sources.PREFIX) else recognise_by_hash(system.expand_home(source))


def _is_like_bonsai(file: Gguf) -> bool:
    metadata, family = file.metadata, file.metadata.get("general.architecture", str)
    if f"{ROTATION_PREFIX}version" not in metadata:
        return False
    return (family, count_trunk_layers(metadata), metadata.optional(f"{family}.embedding_length", int)) == BONSAI_SHAPE


def advising_model(source: str, file: Gguf, fallback: str) -> str | None:
    """Return the published model whose defaults a file gets: its own, or `fallback` if it could be a fine-tune."""
    return recognise(source, file) or (fallback if fallback in PUBLISHED and _is_like_bonsai(file) else None)
