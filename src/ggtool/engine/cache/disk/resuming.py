"""Loading into a slot the longest prefix of its prompt that the disk holds."""

import logging
from collections.abc import Sequence
from functools import partial
from itertools import takewhile

from ggtool.backends import extents
from ggtool.backends.extents import Bytes
from ggtool.engine.cache.disk.names import Names, Page, Point
from ggtool.engine.cache.disk.saving import Saver
from ggtool.engine.cache.disk.store import LEAST_GAIN, Store
from ggtool.engine.cache.disk.transfers import Waiting
from ggtool.engine.cache.prompt_cache import PAGE
from ggtool.engine.slot import Checkpoint, DrafterState, Slot
from ggtool.rounding import ceil_div

log = logging.getLogger(__name__)

BATCH_BYTES = 64 << 20  # of pages, read and checked together. Other slots run between batches


class Resumer:
    """Loads one slot from the disk. Pages go in as they pass their check, but count only once the checkpoint has.

    Until then the slot is good as far as it was: where a page overlaps what it holds, the bits are the same.
    """

    def __init__(self, store: Store, slot: Slot) -> None:
        self._store, self._slot = store, slot
        self._usable = slot.running.tokens[: slot.running.max_reused]
        self._stored: set[str] = set()

    def run(self) -> Waiting[Saver]:
        """Load the prefix, and return the `Saver` for the rest. After OSError or DiskFullError the slot is good."""
        store, slot = self._store, self._slot
        if len(self._usable) >= PAGE:
            names = store.names(self._usable, slot.owner)
            self._stored = yield from store.transfers.read(partial(store.folder.names, names.family))
            while best := self._best(names):
                point, files = best
                if point.length < len(slot.consumed) + LEAST_GAIN or (yield from self._load(names, point)):
                    store.transfers.write(partial(store.folder.touch, files))
                    return Saver(store, slot, self._stored, point.length, files)
        return Saver(store, slot, self._stored, 0, ())

    def _best(self, names: Names) -> tuple[Point, set[str]] | None:
        """Return the furthest complete checkpoint and its files. A model that can rewind needs only pages."""
        trunk, n_bare, bare = self._store.trunk, 0, []
        if trunk.memory.can_rewind:
            whole_pages = names.pages(Point(len(self._usable) // PAGE * PAGE, 0, ()))
            bare = list(takewhile(self._stored.__contains__, (page.name for page in whole_pages)))
            n_bare = len(bare) * PAGE
        for point in sorted(names.points(self._stored), key=lambda point: -point.length):
            if point.n_kept <= trunk.recorder.capacity.max_logged and point.length >= n_bare:
                files = {names.of(point), *(page.name for page in names.pages(point))}
                if files <= self._stored:
                    return point, files
        return (Point(n_bare, 0, ()), set(bare)) if bare else None

    def _read(self, sizes: dict[str, int], n_parts: int = 1) -> Waiting[list[list[Bytes]] | None]:
        folder = self._store.folder
        files = yield from self._store.transfers.read(
            lambda: {name: folder.read(name, n_parts, n_bytes) for name, n_bytes in sizes.items()}
        )
        if lost := [name for name, parts in files.items() if parts is None]:
            log.warning("%s of the prompt cache on disk is damaged or gone", lost[0])
            self._stored.difference_update(lost)
            return None
        return list(filter(None, files.values()))

    def _lacks(self, page: Page) -> bool:
        if page.drafter is None:
            return page.positions.stop > len(self._slot.consumed)
        reach = self._store.drafters[page.drafter].reach(self._slot)
        return reach.origin != page.origin or page.origin + page.positions.stop > reach.end

    def _load_pages(self, pages: Sequence[Page]) -> Waiting[bool]:
        store, slot = self._store, self._slot
        places = [store.past(slot, page.drafter, page.positions) for page in pages]
        files = yield from self._read({p.name: extents.size_of(place) for p, place in zip(pages, places, strict=True)})
        if files is None:
            return False
        for page, place, (data,) in zip(pages, places, files, strict=True):
            if page.drafter is None:
                store.cache.protect(slot, page.positions)
            elif (drafter := store.drafters[page.drafter]).reach(slot).origin != page.origin:
                drafter.restore(slot, None, is_whole=True)
                drafter.align(slot)
            extents.restore(place, data)
        return True

    def _load(self, names: Names, point: Point) -> Waiting[bool]:
        store, slot, memory = self._store, self._slot, self._store.trunk.memory
        store.cache.make_room(slot, point.length)
        pages = list(filter(self._lacks, names.pages(point)))
        n_together = ceil_div(BATCH_BYTES, max(1, extents.size_of(store.cache.page(slot.index, 0))))
        for start in range(0, len(pages), n_together):
            if not (yield from self._load_pages(pages[start : start + n_together])):
                return False
        checkpoint = Checkpoint(point.length, 0, extents.save([]), {})
        if (name := names.of(point)) in self._stored:
            n_bytes = extents.size_of(memory.present(slot.index, point.length, point.n_kept))
            if not (files := (yield from self._read({name: n_bytes}, 1 + len(store.drafters)))):
                return False
            (state, *rest), drafters = files[0], {}
            for drafter, (origin, end), data in zip(store.drafters, point.reaches, rest, strict=True):
                reach = drafter.reach(slot)
                reach.origin, reach.end = origin, end
                drafters[drafter.state_key] = DrafterState(origin, end, data)
            checkpoint = Checkpoint(point.length, point.n_kept, state, drafters)
        store.cache.resume(slot, checkpoint)
        log.info("slot %d reuses %d of a prompt's %d tokens from disk", slot.index, point.length, slot.n_prompt)
        return True
