"""What lowering an op to launches may use, and the batch shapes that launches are made for."""

from collections.abc import Hashable
from dataclasses import dataclass

from ggtool.backends.gpu.device import DeviceInfo, Region
from ggtool.backends.ops import Buffer, KvCache
from ggtool.rounding import round_up


def width_bucket(n_rows: int) -> int:
    """Launches are made for these widths, and kernels skip the rows that are not live."""
    return 0 if n_rows == 0 else 1 << (n_rows - 1).bit_length() if n_rows <= 64 else round_up(n_rows, 64)


def depth_bucket(depth: int, cache: KvCache) -> int:
    """Wide where the excess is only idle groups, so that programs are recorded rarely. Narrow where it is copied."""
    n_unstaged = cache.shape.n_fast if cache.handle.staging else cache.shape.n_positions
    if depth > n_unstaged:
        return min(round_up(depth, 1024), cache.shape.n_positions)
    return min(round_up(depth, max(1024, 1 << max(0, depth.bit_length() - 3))), n_unstaged)


@dataclass(frozen=True)
class Context:
    device: DeviceInfo
    widths: dict[Buffer, int]  # the bucket of each count
    depths: dict[int, int]  # for each slot in the batch, the bucket of its length
    scratch: dict[Hashable, Region]

    def width(self, count: Buffer, rows: Buffer | None = None) -> int:
        """No more than the buffer `rows` has."""
        return min(self.widths[count], rows.shape[0]) if rows else self.widths[count]
