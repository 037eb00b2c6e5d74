"""What a model remembers of the sequence in each slot."""

from dataclasses import dataclass, field

from ggtool.backends.base import Backend
from ggtool.backends.extents import Extent
from ggtool.backends.ops import KvCache, RecurrentState
from ggtool.backends.recent_ring import recent_start


def _is_ring(cache: KvCache) -> bool:
    return cache.shape.n_cells < cache.shape.n_positions


def _layout(cache: KvCache) -> str:
    return f"{cache.shape.key_type.name}/{cache.shape.value_type.name}/{cache.shape.window * _is_ring(cache)}"


@dataclass
class Memory:
    """A model's caches and recurrent states.

    Flat caches keep every position until it is written again. Rings and recurrent states keep only the present.
    """

    backend: Backend
    caches: list[KvCache] = field(default_factory=list)
    states: list[RecurrentState] = field(default_factory=list)
    recent_rings: list[KvCache] = field(default_factory=list)  # the latest positions of `caches`, in finer types

    @property
    def can_rewind(self) -> bool:
        return not self.states and not self.recent_rings and not any(map(_is_ring, self.caches))

    @property
    def layout(self) -> str:
        """A name for how it is stored. Copies fit another memory of the same model only if this is equal."""
        names = [self.backend.layout_name, *dict.fromkeys(map(_layout, self.caches))]
        return " ".join(names + ["recent"] * bool(self.recent_rings))

    def past(self, slot: int, positions: range) -> list[Extent]:
        """Return where those positions lie in the flat caches."""
        flat = (cache for cache in self.caches if not _is_ring(cache))
        return [extent for cache in flat for extent in self.backend.cache_extents(cache, slot, positions)]

    def present(self, slot: int, length: int, n_kept: int = 0) -> list[Extent]:
        """Return where the rest lies, for a sequence of `length` whose last `n_kept` rows are still in the log."""
        extents = [extent for state in self.states for extent in self.backend.state_extents(state, slot, n_kept)]
        for ring in filter(_is_ring, self.caches):
            extents += self.backend.cache_extents(ring, slot, range(max(0, length - ring.shape.window), length))
        for ring in self.recent_rings:
            extents += self.backend.cache_extents(ring, slot, range(recent_start(length), length))
        return extents
