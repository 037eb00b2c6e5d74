"""Saved slots: a ZIP archive of stored entries, each with its CRC-32. docs/dev/formats.md has the format."""

import hashlib
import logging
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from pydantic import BaseModel, NonNegativeInt, ValidationError

from ggtool.backends import extents
from ggtool.backends.extents import LAYOUT_VERSION, Bytes
from ggtool.engine.cache.prompt_cache import PAGE, Parked, PromptCache
from ggtool.engine.slot import Checkpoint, DrafterState, Slot
from ggtool.errors import RequestError
from ggtool.formats.gguf_read import Gguf
from ggtool.formats.output import whole_or_nothing
from ggtool.models.image_rows import FIRST_IMAGE_ID
from ggtool.models.trunk import Trunk
from ggtool.rounding import ceil_div
from ggtool.weights.architecture import head_names

log = logging.getLogger(__name__)

VERSION = 2  # version 1 differs only in that its tokens are never the ids of images
_HEADER = "slot.json"
_MAX_HEADER_BYTES = 64 << 20
_N_CHECKPOINTS = 3  # the end, and those that a next turn without the reply's thought needs

Reaches = dict[str, tuple[NonNegativeInt, NonNegativeInt]]  # each drafter's origin and end


class _Version(BaseModel):
    version: int


class _CheckpointEntry(BaseModel):
    length: NonNegativeInt
    n_kept: NonNegativeInt
    drafters: Reaches


class _Header(_Version):
    model: str
    layout: str
    tokens: list[NonNegativeInt]
    n_prompt: NonNegativeInt
    drafters: Reaches
    checkpoints: list[_CheckpointEntry]
    constants: str | None = None  # the first files have none


def model_digest(file: Gguf) -> str:
    """Hash the name, type, shape and two rows of each tensor of the trunk. A head does not count."""
    digest, in_head = hashlib.sha256(), set(head_names(file))
    for name in sorted(file.tensors.keys() - in_head):
        tensor = file.tensors[name]
        digest.update(f"{name} {tensor.type.ggml_id} {list(tensor.shape)}".encode())
        for row in (0, tensor.n_rows // 2):
            digest.update(tensor.read_rows(range(row, row + 1)))
    return digest.hexdigest()


def _constants_digest(file: Gguf) -> str:
    """Hash the numbers in the metadata that a state depends on. Grafting a head leaves them as they are."""
    prefix = file.metadata.get("general.architecture", str)
    used = (f"{prefix}.rope.", f"{prefix}.attention.layer_norm", f"{prefix}.ssm.")
    entries = (value.encode(key) for key, value in sorted(file.metadata.values.items()) if key.startswith(used))
    return hashlib.sha256(b"".join(entries)).hexdigest()


def state_layout(trunk: Trunk) -> str:
    """Name the layout and arithmetic of a state. All CPUs compute the same bits, but two GPUs need not agree."""
    return f"{LAYOUT_VERSION} {trunk.memory.layout} {trunk.recorder.backend.device_description}".strip()


def _reaches(states: Mapping[str, DrafterState]) -> Reaches:
    return {key: (state.origin, state.end) for key, state in states.items()}


def _drafter_entries(prefix: str, states: Mapping[str, DrafterState]) -> Iterator[tuple[str, Bytes]]:
    return ((f"{prefix}drafter-{index}", state.data) for index, state in enumerate(states.values()))


def _read(archive: zipfile.ZipFile, name: str) -> Bytes:
    return np.frombuffer(archive.read(name), np.uint8)


def _read_drafters(archive: zipfile.ZipFile, prefix: str, reaches: Reaches) -> dict[str, DrafterState]:
    entries = enumerate(reaches.items())
    return {key: DrafterState(*reach, _read(archive, f"{prefix}drafter-{index}")) for index, (key, reach) in entries}


class SlotFiles:
    def __init__(self, trunk: Trunk, cache: PromptCache) -> None:
        """Hash the model now, as it loads, because its path may name another file later."""
        self._memory, self._cache, self._capacity = trunk.memory, cache, trunk.recorder.capacity
        self._model, self._n_vocab = trunk.recorder.weights.file, trunk.recorder.arch.n_vocab
        self._digest, self._constants = model_digest(self._model), _constants_digest(self._model)
        self._layout = state_layout(trunk)

    def _pages(self, slot: Slot, length: int) -> dict[str, list[extents.Extent]]:
        return {f"page-{page}": self._cache.page(slot.index, page, length) for page in range(ceil_div(length, PAGE))}

    def save(self, slot: Slot, path: Path) -> None:
        frozen, pages = self._cache.freeze(slot), self._pages(slot, len(slot.consumed))
        checkpoints = frozen.checkpoints[-_N_CHECKPOINTS:]
        header = _Header(
            version=VERSION,
            model=self._digest,
            constants=self._constants,
            layout=self._layout,
            tokens=frozen.consumed,
            n_prompt=frozen.n_prompt,
            drafters=_reaches(frozen.drafters),
            checkpoints=[
                _CheckpointEntry(length=each.length, n_kept=each.n_kept, drafters=_reaches(each.drafters))
                for each in checkpoints
            ],
        )
        entries = dict(_drafter_entries("", frozen.drafters))
        for index, checkpoint in enumerate(checkpoints):
            entries[f"checkpoint-{index}/state"] = checkpoint.state
            entries.update(_drafter_entries(f"checkpoint-{index}/", checkpoint.drafters))
        n_bytes = sum(map(len, entries.values())) + sum(map(extents.size_of, pages.values()))
        output = whole_or_nothing(path, n_bytes, [self._model.path], is_private=True)
        with output as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(_HEADER, header.model_dump_json())
            for name, data in entries.items():
                archive.writestr(name, data.data)
            for name, parts in pages.items():
                archive.writestr(name, extents.save(parts).data)

    def _read_header(self, archive: zipfile.ZipFile) -> _Header:
        """Read and check `slot.json`. Raises ValueError for a file that must not be restored."""
        if any(entry.compress_type != zipfile.ZIP_STORED or entry.flag_bits & 1 for entry in archive.infolist()):
            raise ValueError("it is not a saved slot: an entry is compressed or encrypted")
        if archive.getinfo(_HEADER).file_size > _MAX_HEADER_BYTES:
            raise ValueError(f"its header is larger than {_MAX_HEADER_BYTES >> 20} MiB")
        text = archive.read(_HEADER)
        if (version := _Version.model_validate_json(text).version) not in (1, VERSION):
            raise ValueError(f"its version is {version}, and this ggtool reads up to version {VERSION}")
        header = _Header.model_validate_json(text)
        foreign = (t for t in header.tokens if t >= self._n_vocab and not FIRST_IMAGE_ID <= t <= 3 * FIRST_IMAGE_ID)
        if header.model != self._digest or any(foreign):
            raise ValueError(f"it was saved from another model than {self._model.path.name}")
        if len(header.tokens) >= self._capacity.n_positions:
            raise ValueError(f"its {len(header.tokens)} tokens do not fit a context of {self._capacity.n_positions}")
        if damaged := archive.testzip():
            raise ValueError(f"it is damaged: the checksum of {damaged} is wrong")
        return header

    def _read_state(self, archive: zipfile.ZipFile, header: _Header, slot: Slot) -> Parked | None:
        """Read all but the pages. Return None if this engine would compute another state, or lacks room for it."""
        length, checkpoints = len(header.tokens), []
        if header.constants not in (None, self._constants):
            return None
        if header.layout != self._layout or any(c.n_kept > self._capacity.max_logged for c in header.checkpoints):
            return None
        sizes = {name: extents.size_of(parts) for name, parts in self._pages(slot, length).items()}
        for index, entry in enumerate(header.checkpoints):
            prefix = f"checkpoint-{index}/"
            sizes[prefix + "state"] = extents.size_of(self._memory.present(slot.index, entry.length, entry.n_kept))
            state, drafters = _read(archive, prefix + "state"), _read_drafters(archive, prefix, entry.drafters)
            checkpoints.append(Checkpoint(entry.length, entry.n_kept, state, drafters))
        lengths = [each.length for each in checkpoints if each.n_kept <= each.length]
        if lengths[-1:] != [length] or len(lengths) < len(checkpoints) or lengths != sorted(set(lengths)):
            raise ValueError("it is damaged: its checkpoints do not match its tokens")
        if any(archive.getinfo(name).file_size != size for name, size in sizes.items()):
            raise ValueError("it is damaged: an entry has the wrong size")
        drafters = _read_drafters(archive, "", header.drafters)
        return Parked(slot.index, header.tokens, header.n_prompt, slot.last_used, checkpoints, drafters)

    def restore(self, slot: Slot, path: Path) -> list[int]:
        """Load a file into the slot, and return its tokens.

        The slot is left empty if they must be read again. A refused file changes nothing.
        """
        try:
            with zipfile.ZipFile(path) as archive:
                header = self._read_header(archive)
                state, length = self._read_state(archive, header, slot), len(header.tokens)
                self._cache.make_room(slot, length)
                self._cache.vacate(slot)
                self._cache.clear(slot)
                if state is None:
                    log.info("%s was saved with other settings, so its %d tokens are read again", path.name, length)
                    return header.tokens
                for page, (name, parts) in enumerate(self._pages(slot, length).items()):
                    self._cache.protect(slot, range(page * PAGE, (page + 1) * PAGE))
                    extents.restore(parts, _read(archive, name))
        except (zipfile.BadZipFile, ValidationError, KeyError, EOFError, NotImplementedError):
            raise RequestError("filename", f"{path.name} is not a saved slot, or is damaged") from None
        except OSError as error:
            raise RequestError("filename", f"{path.name}: {error.strerror}") from None
        except ValueError as error:
            raise RequestError("filename", f"{path.name}: {error}") from None
        self._cache.thaw(slot, state, length)
        self._cache.trim()
        return header.tokens
