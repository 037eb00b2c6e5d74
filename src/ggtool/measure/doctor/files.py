"""The File check: published files have their makers' hashes, and a graft strips to its trunk's."""

import hashlib
from collections.abc import Iterable

from ggtool.formats.gguf_read import Gguf
from ggtool.formats.tensors import read_chunks
from ggtool.hub.published import PUBLISHED
from ggtool.measure.doctor.verdict import Verdict, judged
from ggtool.progress import byte_progress
from ggtool.resolve.files import ModelFiles
from ggtool.rewrite.graft.bare_trunk import bare_trunk
from ggtool.weights.architecture import head_names

_ADVICE = "download the file again; for one in ggtool's cache, see `ggtool cache list` and `ggtool cache clean`"


def _sha256(file: Gguf, chunks: Iterable[bytes], start: bytes = b"") -> str:
    """Hash the bytes afresh. A start trusts a stored hash, and so cannot notice a file that has rotted since."""
    digest = hashlib.sha256(start)
    with byte_progress(f"hashing {file.path.name}", file.file_bytes) as advance:
        for chunk in chunks:
            digest.update(chunk)
            advance(len(chunk))
    return digest.hexdigest()


def _compare(file: Gguf, is_model: bool) -> tuple[str, str, set[str]] | None:
    """Return whose hash the file should have, the hash that it has, and the right ones. None if no hash is known."""
    blobs = [blob for model in PUBLISHED.values() for blob in (*model.blobs.values(), *model.other_blobs)]
    if expected := {blob.etag for blob in blobs if blob.n_bytes == file.file_bytes}:
        return "its makers' hash", _sha256(file, read_chunks(file.path, 0, file.file_bytes)), expected
    if is_model and head_names(file) and (recorded := (trunk := bare_trunk(file)).recorded_sha256):
        whose = "its makers' hash" if any(blob.etag == recorded for blob in blobs) else "its trunk's hash"
        return f"{whose} without the head", _sha256(file, trunk.chunks(), trunk.header()), {recorded}
    return None


def _may_be_fine_tune(file: Gguf) -> bool:
    """Whether all that it has in common with a published file is its size."""
    return not file.path.name.lower().startswith("ternary-bonsai") and "graft.trunk.sha256" not in file.metadata


def check_files(files: ModelFiles) -> Verdict:
    compared = {key: found for key, part in files.parts.items() if (found := _compare(part.file, key == "model"))}
    if not compared:
        return Verdict("File", "skipped", "it is neither a published Bonsai nor a graft, so no hash is known")
    findings = (
        f"{files.parts[key].file.path.name} {'has' if found in expected else 'does not have'} {whose}"
        for key, (whose, found, expected) in compared.items()
    )
    wrong = [files.parts[key].file for key, (_, found, expected) in compared.items() if found not in expected]
    figures = {f"{key}_sha256": found for key, (_, found, _) in compared.items()}
    if wrong and all(map(_may_be_fine_tune, wrong)):
        return Verdict("File", "noted", "; ".join([*findings, "that is right only for a model of your own"]), figures)
    return judged("File", not wrong, "; ".join(findings), figures, _ADVICE)
