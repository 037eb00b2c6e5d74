"""Names the disk cache's folder by a hash of everything but the tokens that decides a stored state's bits."""

import hashlib
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ggtool import system
from ggtool.engine.cache.slot_file import model_digest, state_layout
from ggtool.engine.drafting.learned import LearnedDrafter
from ggtool.engine.settings import EngineSettings
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf
from ggtool.models.trunk import Trunk
from ggtool.store.entries import Entry
from ggtool.store.prompts import VERSION, PromptFolder

Stamps = Mapping[Path, tuple[int, int, int]]
_FIRST_RELEASE = "0.1.0"  # part of every key of version 1. Later releases share them while LAYOUT_VERSION stands


def stamps_of(*files: Gguf | None) -> Stamps:
    """Return each file's size and times, which change with any write to it or any other file in its place."""
    statuses = {path: path.stat() for file in files if file for path in file.paths}
    return {path: (each.st_size, each.st_mtime_ns, system.change_time_ns(path)) for path, each in statuses.items()}


def _file_facts(file: Gguf, before: Stamps) -> tuple[object, ...]:
    """Return a file's stamps and digests. The digests are for file systems that keep no time of change."""
    header = hashlib.sha256(b"".join(value.encode(key) for key, value in file.metadata.values.items()))
    facts = ([before[path] for path in file.paths], header.hexdigest(), model_digest(file))
    if not stamps_of(file).items() <= before.items():
        raise GgtoolError(f"{file.path} changed while it was being loaded")
    return facts


def state_identity(
    trunk: Trunk, draft_file: Gguf | None, before: Stamps, drafters: Sequence[LearnedDrafter], settings: EngineSettings
) -> str:
    """Hash all that decides a state's bits. Raises GgtoolError or OSError if the files differ from `before`."""
    facts = (
        (VERSION, _FIRST_RELEASE, state_layout(trunk)),
        (np.__version__, platform.machine()),  # NumPy makes the RoPE tables
        trunk.recorder.backend.driver,
        [_file_facts(file, before) for file in (trunk.recorder.weights.file, draft_file) if file],
        [drafter.state_key for drafter in drafters],
        (settings.draft_window, settings.draft_depth_max, settings.ingest_tail) if drafters else None,
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def folder_for(identity: str, trunk: Trunk, max_bytes: int) -> PromptFolder:
    source = f"conversations with {trunk.recorder.weights.file.path.absolute()}, on {trunk.memory.layout}"
    return PromptFolder(Entry.of("prompts", identity), source, max_bytes)
