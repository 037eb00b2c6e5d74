"""The trunk's replies on disk: numbered NumPy files, each whole or absent, with a record for every token."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggtool.formats.output import whole_or_nothing

log = logging.getLogger(__name__)

N_LIKELY = 8
Rows = NDArray[np.void]


def row_type(width: int) -> np.dtype[np.void]:
    """Return a token's record: `hidden` is the trunk's state after it, and `likely` the best next tokens, or -1."""
    return np.dtype([("position", "<i4"), ("token", "<i4"), ("likely", "<i4", N_LIKELY), ("hidden", "<f2", width)])


def count_anchors(rows: Rows) -> int:
    """Count the rows that a draft could start from, which are those outside the prompt."""
    return int((rows["likely"][:, 0] >= 0).sum())


@dataclass(frozen=True)
class _Place:
    path: Path
    offset: int
    n_rows: int


class Replies:
    """The collected replies, each a prompt with its answer. Only their places on disk are held in memory."""

    def __init__(self, folder: Path, width: int) -> None:
        self._folder, self.row_type = folder, row_type(width)
        self._places: list[_Place] = []
        self._n_files = self.n_rows = self.n_anchors = 0
        try:
            while self._next_path.exists():
                self._index_next_file()
        except (ValueError, EOFError):
            log.warning("%s is damaged, so the replies from there on are collected again", self._next_path)
        lost = [path for path in folder.glob("replies-*.npy") if path >= self._next_path]
        for path in lost:
            path.unlink()
        self.has_lost_some = bool(lost)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> Rows:
        place = self._places[index]
        return np.fromfile(place.path, self.row_type, place.n_rows, offset=place.offset)

    @property
    def _next_path(self) -> Path:
        return self._folder / f"replies-{self._n_files:05}.npy"

    def _index_next_file(self) -> None:
        rows = np.load(path := self._next_path, mmap_mode="r")
        starts = np.flatnonzero(rows["position"] == 0).tolist()
        for start, stop in zip(starts, [*starts[1:], len(rows)], strict=True):
            self._places.append(_Place(path, rows.offset + start * rows.itemsize, stop - start))
        self._n_files += 1
        self.n_rows += len(rows)
        self.n_anchors += count_anchors(rows)

    def add(self, replies: Sequence[Rows]) -> None:
        if replies:
            rows = np.concatenate(replies)
            with whole_or_nothing(self._next_path, rows.nbytes, ()) as file:
                np.save(file, rows)
            self._index_next_file()
