"""One file of a hub repository: parts of it in our cache, or all of it in the hub's.

`hf_hub_download` starts again from zero after a kill, and accepts corrupt bytes. So the library only transfers a
file. It enters the hub's cache here, in the documented layout, once its hash is right:

    models--OWNER--REPO/blobs/ETAG                the content
    models--OWNER--REPO/snapshots/COMMIT/NAME     a link to it, or the content itself where there are no links
    models--OWNER--REPO/refs/REVISION             the commit
"""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ggtool.errors import GgtoolError
from ggtool.formats.output import require_space
from ggtool.formats.tensors import read_chunks, read_exactly
from ggtool.hub.client import Blob, read_rest, read_span
from ggtool.progress import Advance, byte_progress
from ggtool.store.downloads import partial_path
from ggtool.store.entries import Entry, exclusive

_LARGEST_PADDING = 4096  # spans closer than this are one request
_MOST = 0.95  # with this share of a file wanted, all is fetched, since only all of it has a hash


def hub_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).absolute()


def hub_folder(repository: str) -> Path:
    return hub_cache() / f"models--{repository.replace('/', '--')}"


def _merged(spans: Iterable[range]) -> list[range]:
    merged: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        if merged and span.start - merged[-1].stop < _LARGEST_PADDING:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, span.stop))
        else:
            merged.append(span)
    return merged


@dataclass(frozen=True)
class HubFile:
    """A remote file. Each fetched part is ETAG.OFFSET in `entry`; parts only grow, so a kill loses nothing."""

    label: str
    repository: str
    commit: str
    name: str
    blob: Blob
    entry: Entry
    source: str  # as the user named it, which is what `entry` is for

    @property
    def _url(self) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self.repository, self.name, revision=self.commit)

    @property
    def _snapshot_path(self) -> Path:
        return hub_folder(self.repository) / "snapshots" / self.commit / self.name

    @property
    def _blob_path(self) -> Path:
        return hub_folder(self.repository) / "blobs" / self.blob.etag

    def _whole(self) -> Path | None:
        copies = (self._snapshot_path, self._blob_path)
        return next((path for path in copies if path.exists() and path.stat().st_size == self.blob.n_bytes), None)

    def _parts(self) -> list[tuple[range, Path]]:
        starts = sorted((int(path.suffix[1:]), path) for path in self.entry.folder.glob(f"{self.blob.etag}.*"))
        return [(held, path) for start, path in starts if (held := range(start, start + path.stat().st_size))]

    def _missing(self, spans: Iterable[range]) -> list[range]:
        gaps = _merged(spans)
        for held, _ in self._parts():
            before = (range(gap.start, min(gap.stop, held.start)) for gap in gaps)
            after = (range(max(gap.start, held.stop), gap.stop) for gap in gaps)
            gaps = [gap for gap in (*before, *after) if gap]
        return gaps

    def _is_most(self, spans: list[range]) -> bool:
        """Whether these spans, with the parts that are here already, are nearly all of the file."""
        return sum(map(len, _merged([*(held for held, _ in self._parts()), *spans]))) >= _MOST * self.blob.n_bytes

    def _fetch_parts(self, spans: list[range], advance: Advance) -> None:
        with self.entry.writing(self.source):
            for span in self._missing(spans):
                with (self.entry.folder / f"{self.blob.etag}.{span.start}").open("wb") as file:
                    for chunk in read_span(self.label, self._url, span):
                        advance(file.write(chunk))

    def read(self, span: range) -> bytes:
        if whole := self._whole():
            return read_exactly(whole, span.start, len(span))
        if self._missing([span]):
            self._fetch_parts([span], lambda _: None)
        shares = []
        for held, path in self._parts():
            if shared := range(max(held.start, span.start), min(held.stop, span.stop)):
                shares.append(read_exactly(path, shared.start - held.start, len(shared)))
        return b"".join(shares)

    def bytes_to_fetch(self, spans: list[range]) -> int:
        if self._whole():
            return 0
        if not self._is_most(spans):
            return sum(map(len, self._missing(spans)))
        partial = partial_path(self._blob_path)
        return self.blob.n_bytes - (partial.stat().st_size if partial.exists() else 0)

    def fetch(self, spans: list[range]) -> None:
        """Fetch spans ahead of reading them, in one request for each run of bytes."""
        if self._is_most(spans):
            self.download()
        elif n_bytes := self.bytes_to_fetch(spans):
            require_space(self.label, self.entry.folder, n_bytes)
            with byte_progress(self.name, n_bytes) as advance:
                self._fetch_parts(spans, advance)

    def _is_intact(self, path: Path) -> bool:
        if len(self.blob.etag) not in (40, 64):  # a mirror's own kind of ETag
            return True
        digest = hashlib.sha256() if len(self.blob.etag) == 64 else hashlib.sha1(b"blob %d\0" % self.blob.n_bytes)
        with byte_progress(f"checking {self.name}", self.blob.n_bytes) as advance:
            for chunk in read_chunks(path, 0, self.blob.n_bytes):
                digest.update(chunk)
                advance(len(chunk))
        return digest.hexdigest() == self.blob.etag

    def _download_blob(self) -> None:
        partial = partial_path(self._blob_path)
        partial.parent.mkdir(parents=True, exist_ok=True)
        paths = {"blob": str(self._blob_path), "snapshot": str(self._snapshot_path)}
        self.entry.write_note(f"download-{self.blob.etag}", paths)
        with partial.open("ab") as file:
            require_space(self.label, partial.parent, self.blob.n_bytes - file.tell())
            for held, path in self._parts():
                if file.tell() in held:
                    file.writelines(read_chunks(path, file.tell() - held.start, held.stop - file.tell()))
            if file.tell() < self.blob.n_bytes:
                read_rest(self.label, self._url, file)
            file.flush()
            os.fsync(file.fileno())
        if partial.stat().st_size != self.blob.n_bytes or not self._is_intact(partial):
            for path in (partial, *(path for _, path in self._parts())):
                path.unlink()
            raise GgtoolError(f"{self.label}: the download is corrupt: its hash is not the hub's; try again")
        partial.replace(self._blob_path)

    def _link(self) -> None:
        link = self._snapshot_path
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        try:
            link.symlink_to(os.path.relpath(self._blob_path, link.parent))
        except OSError:  # Windows allows links only in developer mode
            self._blob_path.replace(link)

    def download(self) -> Path:
        """Download the whole file. Another tool's copy is checked once, and replaced if it is corrupt."""
        checked = f"checked-{self.blob.etag}"
        with self.entry.writing(self.source), exclusive(f"blob-{self.blob.etag}", self.label):
            whole = self._whole()
            if not whole or not (self.entry.read_note(checked) or self._is_intact(whole)):
                self._download_blob()
                whole = self._blob_path
            if whole != self._snapshot_path:
                self._link()
            self.entry.write_note(checked, {"name": self.name})
        return self._snapshot_path
