"""The ring that keeps the latest positions of a q4_0 or q3_0 cache in q8_0.

Most of attention's weight falls on those positions, and so does most of what rounding loses. `StoreKv` writes a
position to both caches. `Attention` reads the ring from `recent_start` on, and the main cache before that.
`native/ops.h` and `kernels/attention.h` have the same edge.
"""

from dataclasses import replace

from ggtool.backends.ops import KvShape
from ggtool.formats.tensors import Q3_0, Q4_0, Q8_0
from ggtool.rounding import round_up

COARSE_TYPES = frozenset([Q4_0, Q3_0])
_LEAST_BEHIND = 128
_EDGE_STEP = 64  # the kernels take positions in tiles of this many
_MOST_RECENT = _LEAST_BEHIND + _EDGE_STEP  # the query's own position included


def recent_start(position: int) -> int:
    """Return the first position that a query reads from the ring. It depends on nothing else, such as the batch."""
    return max(0, (position - _LEAST_BEHIND) // _EDGE_STEP * _EDGE_STEP)


def recent_shape(main: KvShape, n_ahead: int) -> KvShape | None:
    """Return the shape of a cache's ring, or None if its types are fine enough without one.

    `n_ahead` is the most positions that may be written from a query's own on: a batch, or rejected drafts. The ring's
    types are rotated where the main cache's are, so one query and one output serve both.
    """
    types = (main.key_type, main.value_type)
    key_type, value_type = (Q8_0 if kind in COARSE_TYPES else kind for kind in types)
    if (key_type, value_type) == types:
        return None
    n_cells = round_up(_MOST_RECENT + n_ahead, 128)
    return replace(
        main, key_type=key_type, value_type=value_type, n_cells=n_cells, vram_cells=n_cells, window=_MOST_RECENT
    )
