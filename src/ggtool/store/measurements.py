"""Figures that take seconds to measure on a device, kept beside its compiled kernels so that each is measured once."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ggtool import __version__, system
from ggtool.errors import GgtoolError
from ggtool.formats.output import whole_or_nothing

_VERSION = 1  # of the file, which holds one JSON number. It is part of the file's name


@dataclass(frozen=True)
class Measurement:
    """One figure. `conditions` are all that it depends on, apart from ggtool's version."""

    name: str
    conditions: tuple[object, ...]

    @property
    def _path(self) -> Path:
        digest = hashlib.sha256(ascii((*self.conditions, __version__)).encode()).hexdigest()
        return system.cache_folder() / "kernels" / f"{self.name}-{_VERSION}-{digest[:16]}.json"

    def recall(self) -> float | None:
        try:
            return float(self._path.read_bytes())
        except (OSError, ValueError):
            return None

    def keep(self, figure: float) -> None:
        data = json.dumps(figure).encode()
        with suppress(OSError, GgtoolError):  # the cache only saves time
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with whole_or_nothing(self._path, len(data), []) as file:
                file.write(data)
