"""The prompt cache on disk, as the engine sees it. No call here but `flush` waits for the disk."""

import logging
from collections import defaultdict
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from ggtool.backends.base import DiskFullError
from ggtool.engine.cache.disk.resuming import Resumer
from ggtool.engine.cache.disk.saving import Saver
from ggtool.engine.cache.disk.store import Store
from ggtool.engine.cache.disk.transfers import Waiting
from ggtool.engine.cache.prompt_cache import PAGE
from ggtool.engine.slot import Checkpoint, Slot

log = logging.getLogger(__name__)


class DiskCache:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._resuming: dict[Slot, Waiting[None]] = {}
        self._awaited: list[Future[Any]] = []
        self._savers: dict[Slot, Saver] = {}
        self._families: defaultdict[Slot, set[str]] = defaultdict(set)  # of the files that each slot has used
        self._erasure: Future[None] | None = None
        self._is_trusted = True
        store.cache.on_checkpoint = self._offer
        store.transfers.write(store.folder.tidy)

    @property
    def has_backlog(self) -> bool:
        return not all(saver.is_done for saver in self._savers.values())

    def is_resuming(self, slot: Slot) -> bool:
        return slot in self._resuming

    def begin(self, slot: Slot) -> None:
        """Start loading the prompt of the slot's new job, which may run once the slot is no longer resuming."""
        self.leave(slot)
        if slot.running.request.cache_prompt:
            self._resuming[slot] = self._resume(slot)

    def _resume(self, slot: Slot) -> Waiting[None]:
        try:
            if self._erasure and not self._erasure.done():
                yield from self._store.transfers.result(self._erasure)
            saver = yield from Resumer(self._store, slot).run()
        except (OSError, DiskFullError) as error:
            log.warning("the prompt cache on disk was not read: %s", error)
            return
        if self._is_trusted:
            self._savers[slot] = saver
            for checkpoint in slot.checkpoints[-1:]:  # from memory, where no pass will take it again
                saver.offer(checkpoint)

    def _note_family(self, slot: Slot) -> None:
        if len(slot.consumed) >= PAGE:
            self._families[slot].add(self._store.names(slot.consumed[:PAGE], slot.owner).family)

    def _offer(self, slot: Slot, checkpoint: Checkpoint) -> None:
        if saver := self._savers.get(slot):
            self._note_family(slot)
            saver.offer(checkpoint)
            saver.advance()

    def advance(self) -> list[Slot]:
        """Move loading and saving on, between rounds. Return the slots that have finished resuming."""
        awaited = {slot: next(steps, None) for slot, steps in self._resuming.items()}
        self._awaited = list(filter(None, awaited.values()))
        self._resuming = {slot: steps for slot, steps in self._resuming.items() if awaited[slot]}
        for saver in self._savers.values():
            saver.advance()
        return [slot for slot in awaited if slot not in self._resuming]

    def await_read(self, seconds: float) -> None:
        """Wait for a read to finish, when the engine has nothing else to do."""
        futures.wait(self._awaited, seconds, futures.FIRST_COMPLETED)

    def end(self, slot: Slot) -> None:
        """Offer a last checkpoint when the slot's job ends, whether finished or not."""
        self._resuming.pop(slot, None)
        self._note_family(slot)
        if (saver := self._savers.get(slot)) and saver.wants(len(slot.consumed)):
            self._offer(slot, self._store.cache.checkpoint(slot))

    def leave(self, slot: Slot) -> None:
        """Stop storing the slot's sequence, because another is about to overwrite it."""
        self._savers.pop(slot, None)

    def erase(self, slot: Slot) -> Future[None]:
        """Remove every sequence that may have gone through the slot. The future says when they are gone, or why not.

        No file records its slot, so only those stay that other slots alone have used since this engine started.
        """
        self.leave(slot)
        own = self._families.pop(slot, set())
        spared = tuple(set[str]().union(*self._families.values()) - own)
        self._erasure = self._store.transfers.erase(lambda: self._store.folder.clear(spared))
        return self._erasure

    def distrust(self) -> None:
        """Store nothing more. After a step that was cut short, a slot's memory may not match its tokens."""
        self._is_trusted = False
        self._savers.clear()

    def flush(self) -> None:
        """Store what is left, for as long as the disk answers."""
        while True:
            for saver in self._savers.values():
                saver.advance()
            if not self._store.transfers.await_write():
                return
