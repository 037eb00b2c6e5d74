"""What lowering an op to launches may use, and the batch shapes that launches are made for."""

from collections.abc import Hashable
from dataclasses import dataclass

from ggtool.backends.gpu.device import DeviceInfo, Region
from ggtool.backends.gpu.layouts import round_up
from ggtool.backends.ops import Buffer


def width_bucket(n_rows: int) -> int:
    """Launches are made for these widths, and kernels skip the rows that are not live."""
    return 0 if n_rows == 0 else 1 << (n_rows - 1).bit_length() if n_rows <= 64 else round_up(n_rows, 64)


def depth_bucket(n_positions: int) -> int:
    """Few enough to record rarely, and close enough that little more than the live tail is staged."""
    return round_up(n_positions, 1024)


@dataclass(frozen=True)
class Context:
    device: DeviceInfo
    widths: dict[Buffer, int]  # the bucket of each count
    depths: dict[int, int]  # for each slot in the batch, the bucket of its length
    scratch: dict[Hashable, Region]

    def width(self, count: Buffer, rows: Buffer | None = None) -> int:
        """No more than the buffer `rows` has."""
        return min(self.widths[count], rows.shape[0]) if rows else self.widths[count]
