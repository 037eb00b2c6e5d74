"""Tells a model from the files that are published beside one: image encoders, drafters and importance matrices."""

import re
from contextlib import suppress
from pathlib import Path

from ggtool.formats.metadata import string
from ggtool.hub.remote_path import HubPath

_DRAFTER_NAME = re.compile(r"(mtp|dflash2?|dspark)-", re.IGNORECASE)
_TYPE_IN_NAME = re.compile(r"[IPT]*Q\d|F16|F32", re.IGNORECASE)  # a model may say that it was made with an imatrix
_ENCODER_KEY = string("clip").encode("general.architecture")
_OTHER_KEYS = (string("dflash").encode("general.architecture"), string("imatrix").encode("general.type"))


def _first_keys(path: Path) -> bytes:
    """Return the start of a local file, where writers put those keys. Parsing a model's header would take long."""
    if not isinstance(path, HubPath):
        with suppress(OSError), path.open("rb") as file:  # or else its load will say what is wrong
            return file.read(4096)
    return b""


def is_encoder(path: Path) -> bool:
    return "mmproj" in path.name.lower() or _ENCODER_KEY in _first_keys(path)


def is_companion(path: Path) -> bool:
    """Whether a GGUF file is no model by itself. A remote one is judged by its name alone."""
    name = path.name.lower()
    if _DRAFTER_NAME.match(name) or "mmproj" in name or ("imatrix" in name and not _TYPE_IN_NAME.search(name)):
        return True
    start = _first_keys(path)
    return any(key in start for key in (_ENCODER_KEY, *_OTHER_KEYS))
