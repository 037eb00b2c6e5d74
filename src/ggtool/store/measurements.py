"""Figures that take seconds to measure on a device, kept beside its compiled kernels so that each is measured once."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from ggtool import __version__
from ggtool.store.entries import KERNELS, keep_kernel_file

_VERSION = 1  # of the file, which holds one JSON value. It is part of the file's name


@dataclass(frozen=True)
class Measurement:
    """One figure. `conditions` are all that it depends on, apart from ggtool's version."""

    name: str
    conditions: tuple[object, ...]

    @property
    def path(self) -> Path:
        digest = hashlib.sha256(ascii((*self.conditions, __version__)).encode()).hexdigest()
        return KERNELS.folder / f"{self.name}-{_VERSION}-{digest[:16]}.json"

    def recall(self) -> float | None:
        try:
            return float(self.path.read_bytes())
        except (OSError, ValueError):
            return None

    def keep(self, figure: object) -> None:
        keep_kernel_file(self.path, json.dumps(figure).encode())
