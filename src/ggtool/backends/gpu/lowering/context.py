"""The context that ops are lowered in, and the batch shapes that launches are made for."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from ggtool.backends.gpu.arguments import Region
from ggtool.backends.gpu.device import DeviceInfo
from ggtool.backends.ops import Buffer
from ggtool.rounding import round_up

T = TypeVar("T")
MAX_GRAPH_ROWS = 64  # the widest batch that has a graph. It holds a round with the longest draft


def width_bucket(n_rows: int) -> int:
    """Round a row count up to a width that launches are made for. Kernels skip the rows that are not live."""
    return 0 if n_rows == 0 else 1 << (n_rows - 1).bit_length() if n_rows <= 64 else round_up(n_rows, 64)


@dataclass(frozen=True)
class BatchShape:
    """The batch sizes that launches are made for. The live batch may be smaller in every way."""

    widths: dict[Buffer, int]  # the bucket of each count
    sequence_rows: int  # how many rows one sequence is expected to have
    depth: int  # the most positions of any sequence
    lengths: dict[int, int]  # by slot, for the copies that stage the slow tier


@dataclass
class Variants:
    """The choices that change a launch's speed and never its bits. `tuning.py` makes them."""

    default: int = 0
    chosen: dict[str, int] = field(default_factory=dict)
    offered: dict[str, int] = field(default_factory=dict)  # the number of options of each choice that was met

    def pick(self, name: str, options: Sequence[T]) -> T:
        """Return the chosen option of a variant. The first option is the best guess, and is used until tuning."""
        if len(options) > 1:
            self.offered[name] = len(options)
        return options[self.chosen.get(name, self.default) % len(options)]


@dataclass(frozen=True)
class Context:
    """The inputs of lowering. All ops share the scratch: "large" and "small" are rooms, and "counters" rest at zero."""

    device: DeviceInfo
    batch: BatchShape
    scratch: dict[str, Region]
    variants: Variants

    def width(self, count: Buffer, rows: Buffer | None = None) -> int:
        """Return the rows to launch for, and no more than the buffer `rows` has."""
        width = self.batch.widths[count]
        return min(width, rows.shape[0]) if rows else width
