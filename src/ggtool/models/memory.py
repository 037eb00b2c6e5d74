"""What a model remembers of the sequence in each slot."""

from dataclasses import dataclass, field

from ggtool.backends.base import Backend
from ggtool.backends.extents import Extent
from ggtool.backends.ops import KvCache, RecurrentState


def _is_ring(cache: KvCache) -> bool:
    return cache.shape.n_cells < cache.shape.n_positions


def _layout(cache: KvCache) -> str:
    return f"{cache.shape.key_type.name}/{cache.shape.value_type.name}/{cache.shape.window * _is_ring(cache)}"


@dataclass
class Memory:
    """Flat caches keep every position until it is written again. Rings and recurrent states keep only the present."""

    backend: Backend
    caches: list[KvCache] = field(default_factory=list)
    states: list[RecurrentState] = field(default_factory=list)

    @property
    def can_rewind(self) -> bool:
        return not self.states and not any(map(_is_ring, self.caches))

    @property
    def layout(self) -> str:
        """Copies fit another memory of the same model only if this is equal."""
        return " ".join([self.backend.layout_name, *dict.fromkeys(map(_layout, self.caches))])

    def past(self, slot: int, positions: range) -> list[Extent]:
        """Those positions of the flat caches."""
        flat = (cache for cache in self.caches if not _is_ring(cache))
        return [extent for cache in flat for extent in self.backend.cache_extents(cache, slot, positions)]

    def present(self, slot: int, length: int, n_kept: int = 0) -> list[Extent]:
        """The rest, for a sequence of `length` whose last `n_kept` rows are still in the log."""
        extents = [extent for state in self.states for extent in self.backend.state_extents(state, slot, n_kept)]
        for ring in filter(_is_ring, self.caches):
            extents += self.backend.cache_extents(ring, slot, range(max(0, length - ring.shape.window), length))
        return extents
