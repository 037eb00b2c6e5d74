"""The slow tier of a KV cache on the CPU: a mapped file, which takes disk space as it fills."""

import math
import mmap
import tempfile
import weakref

import numpy as np

from ggtool import system
from ggtool.backends.base import DiskFullError


class DiskTier:
    def __init__(self, shape: tuple[int, int, int, int], n_fast_tiles: int) -> None:
        """Map a file of [slots, tiles, heads, bytes]. It is in the cache folder because /tmp is often memory."""
        self._folder = system.cache_folder()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        system.grow_sparse(self._file, n_bytes := math.prod(shape))
        self.tiles = np.frombuffer(mmap.mmap(self._file.fileno(), n_bytes), np.uint8).reshape(shape)
        self._n_fast_tiles = n_fast_tiles
        self._n_reserved = [0] * shape[0]

    def reserve(self, slot: int, n_tiles: int) -> None:
        """Take the disk space for a slot's first tiles. Touching a page that has none would raise SIGBUS."""
        start, stop = self._n_reserved[slot], min(n_tiles - self._n_fast_tiles, self.tiles.shape[1])
        if stop <= start:
            return
        slot_bytes, tile_bytes = self.tiles.strides[:2]
        try:
            system.reserve_space(self._file, slot * slot_bytes + start * tile_bytes, (stop - start) * tile_bytes)
        except OSError as error:
            raise DiskFullError(f"the KV cache cannot grow on the disk of {self._folder}: {error.strerror}") from None
        self._n_reserved[slot] = stop
