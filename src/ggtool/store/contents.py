"""Listing and removing the entries of the cache folder."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ggtool import system
from ggtool.errors import GgtoolError
from ggtool.formats.output import remove_folder
from ggtool.store import prompts
from ggtool.store.downloads import downloads_of, remove_downloads, served_downloads
from ggtool.store.entries import KERNELS, KINDS, Entry, entries, kernel_files, orphans

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listed:
    id: str
    kind: str
    source: str
    bytes: int
    files: list[str]


def _describe(entry: Entry) -> Listed:
    sizes = {}
    for path in kernel_files() if entry == KERNELS else (*entry.folder.glob("*"), *downloads_of(entry)):
        with suppress(FileNotFoundError):  # a server evicts prompts at any time
            if not path.is_symlink():
                sizes[str(path)] = path.stat().st_size
    return Listed(entry.key, entry.kind, entry.source, sum(sizes.values()), sorted(sizes))


def _all_entries() -> list[Entry]:
    return [entry for kind in KINDS for entry in sorted(entries(kind), key=lambda entry: entry.source)]


def list_cache() -> list[Listed]:
    return list(map(_describe, _all_entries()))


def _matches(entry: Entry, name: str) -> bool:
    return name == entry.kind if name in KINDS else name == entry.key or name.lower() in entry.source.lower()


def _remove(entry: Entry) -> Listed | None:
    try:
        with prompts.locked(entry) if entry.kind == "prompts" else entry.locked(entry.source, wait=False):
            listed = _describe(entry)
            if entry == KERNELS:
                for path in kernel_files():
                    path.unlink(missing_ok=True)
                return listed
            remove_downloads(entry)
            with suppress(FileNotFoundError):
                remove_folder(entry.folder)
    except OSError as error:
        if isinstance(error, TimeoutError) or system.is_in_use(error):
            return None
        raise
    return listed


def clean_cache(names: Sequence[str] = (), dry_run: bool = False) -> tuple[list[Listed], list[str]]:
    """Remove the entries that `names` match, or all. A model's kernel-order copies go with it.

    The kind `hub` leaves the downloads that are being served, which must be named.
    Returns them, and the sources of those that stay because they are being written, or on Windows are open.
    """
    chosen = _all_entries()
    for name in names:
        if name not in KINDS and not (name and any(_matches(entry, name) for entry in chosen)):
            raise GgtoolError(f"nothing in the cache matches {name!r}; `ggtool cache list` shows what it holds")
    chosen = [entry for entry in chosen if not names or any(_matches(entry, name) for name in names)]
    for entry in served_downloads() if "hub" in names else ():
        if not any(name != "hub" and _matches(entry, name) for name in names):
            log.info(
                "%s stays, since it is served from there; `ggtool cache clean %s` removes it", entry.source, entry.key
            )
            chosen.remove(entry)
    going = {Path(file).resolve() for entry in chosen for file in _describe(entry).files}
    chosen += [entry for entry in orphans(going) if entry not in chosen]
    outcomes = {entry: _describe(entry) if dry_run else _remove(entry) for entry in chosen}
    return list(filter(None, outcomes.values())), [entry.source for entry in chosen if not outcomes[entry]]
