"""The record that each server keeps of its loaded models, so that another command can say who holds the memory."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from ggtool import system
from ggtool.errors import GgtoolError
from ggtool.formats.json_file import read_json
from ggtool.progress import format_gib

_VERSION = 1  # of the file, which is a `_Holder` as JSON. It is part of the file's name
_CLOCK_SLACK_SECONDS = 60  # Linux works out when a process started from the time of day, which may be corrected


@dataclass(frozen=True)
class _Holder:
    pid: int
    started: float  # tells the server from a later process with its id
    address: str
    models: list[str]
    vram_bytes: int

    @property
    def is_running(self) -> bool:
        try:
            return abs(psutil.Process(self.pid).create_time() - self.started) < _CLOCK_SLACK_SECONDS
        except psutil.Error:
            return False


def _folder() -> Path:
    return system.cache_folder() / "servers"


def record(address: str, models: list[str], vram_bytes: int) -> None:
    """Record what this process's server holds now. A cache that cannot be written costs only the notice."""
    path = _folder() / f"{_VERSION}-{hashlib.sha256(address.encode()).hexdigest()[:16]}.json"
    with suppress(OSError):
        if not models:
            return path.unlink()
        holder = _Holder(os.getpid(), psutil.Process().create_time(), address, models, vram_bytes)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(vars(holder)), "ascii")


def _holders() -> Iterator[_Holder]:
    """Yield the servers that are running, but for the one that this process belongs to."""
    for path in sorted(_folder().glob(f"{_VERSION}-*.json")):
        with suppress(GgtoolError, OSError):  # it is being written or removed
            if (holder := read_json(path, _Holder)).is_running and holder.pid != os.getppid():
                yield holder


def notice(only_vram: bool) -> str:
    """Say which server holds the most of the card, or of any memory, and what to do. It is empty if none does."""
    holder = max(_holders(), key=lambda holder: holder.vram_bytes, default=None)
    if holder is None or (only_vram and not holder.vram_bytes):
        return ""
    held = f"{format_gib(holder.vram_bytes)} of the card" if only_vram else "memory"
    return (
        f"a ggtool server (process {holder.pid}) holds {held} for {', '.join(holder.models)}: chat, run and batch "
        f"can use it with `--url {holder.address}`, and `ggtool unload --url {holder.address}` frees it"
    )
