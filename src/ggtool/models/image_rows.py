"""Images in a sequence: rows that replace the embedding's, and RoPE positions that fall behind the cache's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ggtool.backends import ops

# An image's rows have ids from here up, which follow from its content. So whatever compares tokens compares images.
FIRST_IMAGE_ID = 1 << 61


@dataclass(eq=False)
class PlacedImage:
    start: int  # in its sequence
    grid: tuple[int, int]
    rows: NDArray[np.float32] | None = None  # there only while passes read it

    @property
    def stop(self) -> int:
        return self.start + self.grid[0] * self.grid[1]


def rope_places(images: Sequence[PlacedImage], indices: range) -> NDArray[np.int32]:
    """Return [row, axis] of RoPE positions.

    An image's rows are at (p, p + y, p + x), and the text after it goes on from its longer side.
    """
    places, lag = np.arange(indices.start, indices.stop, dtype=np.int32)[:, None].repeat(ops.N_AXES, 1), 0
    for image in (image for image in images if image.start < indices.stop):
        first, end = (min(max(0, edge - indices.start), len(indices)) for edge in (image.start, image.stop))
        if first < end:
            y, x = np.divmod(np.arange(first, end) + indices.start - image.start, image.grid[1])
            places[first:end] = image.start - lag + np.stack([0 * y, y, x], axis=1)
        own_lag = image.stop - image.start - max(image.grid)
        places[end:] -= own_lag
        lag += own_lag
    return places
