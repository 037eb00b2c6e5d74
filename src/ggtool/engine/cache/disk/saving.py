"""Storing a job's checkpoints, with those of their pages that the folder lacks."""

import logging
from collections import deque
from collections.abc import Collection, Container, Iterator, Sequence
from functools import partial

from ggtool.backends import extents
from ggtool.backends.extents import Bytes
from ggtool.engine.cache.disk.names import Point
from ggtool.engine.cache.disk.store import LEAST_GAIN, Store
from ggtool.engine.cache.prompt_cache import PAGE
from ggtool.engine.slot import Checkpoint, Slot
from ggtool.progress import format_bytes

log = logging.getLogger(__name__)

_MAX_WAITING = 3  # checkpoints in the queue. If the disk is slow, the earliest is dropped
_FAR_GAIN = 2 * PAGE  # for a checkpoint far from the prompt's end, where few prompts differ


class Saver:
    """Writes one slot's checkpoints and pages to the disk.

    It copies pages only as the writer has room, so it must be dropped before the slot takes another sequence.
    """

    def __init__(
        self, store: Store, slot: Slot, stored: set[str], n_stored: int, prompt_files: Collection[str]
    ) -> None:
        """The folder has the files `stored`, of which `prompt_files` hold the prompt's first `n_stored` tokens."""
        self._store, self._slot = store, slot
        self._stored, self._n_stored, self._prompt_files = stored, n_stored, prompt_files
        self._waiting: deque[Checkpoint] = deque(maxlen=_MAX_WAITING)
        self._current: Iterator[bool] | None = None
        self._has_stopped = False  # the writer's thread sets it too

    @property
    def is_done(self) -> bool:
        return self._has_stopped or not (self._current or self._waiting)

    def wants(self, length: int) -> bool:
        gain = LEAST_GAIN if length > self._slot.n_prompt - PAGE else _FAR_GAIN
        return length >= max(PAGE, self._n_stored + gain) and not self._has_stopped

    def offer(self, checkpoint: Checkpoint) -> None:
        if self.wants(checkpoint.length):
            self._waiting.append(checkpoint)
            self._n_stored = checkpoint.length

    def advance(self) -> None:
        while not self.is_done and self._store.transfers.has_room:
            self._current = self._current or self._save(self._waiting.popleft())
            if not next(self._current, False):
                self._current = None

    def _write(self, name: str, parts: Sequence[Bytes], spared: Container[str]) -> None:
        def write() -> None:
            try:
                if not self._has_stopped:
                    self._store.folder.write(name, parts, spared)
            except BaseException:
                self._has_stopped = True
                raise

        self._store.transfers.write(write, sum(map(len, parts)))
        self._stored.add(name)

    def _fits(self, point: Point, n_state_bytes: int) -> bool:
        """Whether a checkpoint and its pages fit the budget. A larger one would evict everything and still fail."""
        store, lengths = self._store, [(None, point.length), *enumerate(end - origin for origin, end in point.reaches)]
        n_bytes = n_state_bytes + sum(extents.size_of(store.past(self._slot, each, range(n))) for each, n in lengths)
        if n_bytes > store.folder.max_bytes:
            log.info("--cache-disk is too small for %d tokens, which take %s", point.length, format_bytes(n_bytes))
        return n_bytes <= store.folder.max_bytes

    def _save(self, checkpoint: Checkpoint) -> Iterator[bool]:
        """Queue the missing pages, yielding after each. The checkpoint goes last, so a reader finds it complete."""
        store, slot = self._store, self._slot
        if any(drafter.state_key not in checkpoint.drafters for drafter in store.drafters):
            return  # from a slot that was saved with other drafters
        states = [checkpoint.drafters[drafter.state_key] for drafter in store.drafters]
        point = Point(checkpoint.length, checkpoint.n_kept, tuple((state.origin, state.end) for state in states))
        parts = [checkpoint.state, *(state.data for state in states)]
        # A template may rewrite a reply, so its end never displaces the prompt's checkpoint.
        is_reply = point.length >= slot.n_prompt
        if not self._fits(point, sum(map(len, parts)) * (1 + is_reply)):
            self._waiting.clear()
            self._n_stored = store.trunk.recorder.capacity.n_positions  # so it wants no later one
            return
        names = store.names(slot.consumed[: point.length], slot.owner)
        pages, name = list(names.pages(point)), names.of(point)
        files = {name, *(page.name for page in pages)}
        spared = files.union(self._prompt_files) if is_reply else files
        for page in (page for page in pages if page.name not in self._stored):
            if page.drafter is not None:
                reach = store.drafters[page.drafter].reach(slot)
                if reach.origin != page.origin or reach.end < page.origin + page.positions.stop:
                    return  # it has started afresh since
            self._write(page.name, [extents.save(store.past(slot, page.drafter, page.positions))], spared)
            yield True
        self._write(name, parts, spared)
        store.transfers.write(partial(store.folder.touch, files))
        self._prompt_files = files
