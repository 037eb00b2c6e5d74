"""The engine: it queues requests, gives them slots, and runs a round at each step."""

import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar

from ggtool.backends.base import DiskFullError
from ggtool.engine.build.assembly import Models
from ggtool.engine.build.plan import Plan
from ggtool.engine.cache.disk.disk_cache import DiskCache
from ggtool.engine.cache.disk.identity import Stamps, folder_for, state_identity
from ggtool.engine.cache.disk.store import Store
from ggtool.engine.cache.prompt_cache import PromptCache
from ggtool.engine.cache.slot_file import SlotFiles
from ggtool.engine.drafting.chain import Chain
from ggtool.engine.job import Job
from ggtool.engine.request import (
    ContextExceededError,
    Done,
    Event,
    Failed,
    QueueFullError,
    Request,
    Timings,
    Token,
    check_tokens,
)
from ggtool.engine.run.fairness import ReplyShare, take_turn
from ggtool.engine.run.images import Images, place_images
from ggtool.engine.run.prompt_scores import PromptScorer
from ggtool.engine.run.round import Rounds
from ggtool.engine.run.slowdown import SlowdownWatch, time_narrow_pass
from ggtool.engine.settings import EngineSettings
from ggtool.engine.slot import Slot
from ggtool.engine.status import SlotStatus, Status
from ggtool.errors import GgtoolError, RequestError
from ggtool.models.image_rows import FIRST_IMAGE_ID
from ggtool.text.image_marks import IMAGE_ROW
from ggtool.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

T = TypeVar("T")
_POLL_SECONDS = 0.01  # while only the disk has work


class Engine:
    """Schedules and runs requests. Only `submit`, `call`, `status` and `is_idle` may be used from other threads."""

    def __init__(self, models: Models, tokenizer: Tokenizer, plan: Plan, settings: EngineSettings) -> None:
        self.models, self.trunk, self.tokenizer, self.plan = models, models.trunk, tokenizer, plan
        recorder = models.trunk.recorder
        self.arch, self.backend, self.capacity = recorder.arch, recorder.backend, recorder.capacity
        self.chain = Chain(models, plan.layout, settings)
        self._slots = [Slot(index) for index in range(self.capacity.n_slots)]
        self.cache = PromptCache(
            self.trunk, self.chain.learned, self._slots, tokenizer.end_ids, plan.cache_bytes, settings.max_checkpoints
        )
        self._scorer = PromptScorer(self.trunk)
        self._rounds = Rounds(self.trunk, self.chain, self.cache, self._scorer, plan.layout.prefill_rows)
        self.images = Images(models.encoder, plan.layout.prefill_rows) if models.encoder else None
        self.reply_share, self._settings = ReplyShare(), settings
        self._files = SlotFiles(self.trunk, self.cache)
        self._disk: DiskCache | None = None
        self._totals = Timings()
        self._arrival = threading.Condition()  # guards the next three, and which job a slot has
        self._aborted_for: GgtoolError | None = None
        self._waiting: list[Job] = []
        self._calls: deque[tuple[Callable[[], Any], Future[Any]]] = deque()

    def cache_on_disk(self, max_bytes: int, stamps: Stamps) -> None:
        """Call before the first request, with the stamps that its files had before loading. 0 leaves it off."""
        if not max_bytes:
            return
        drafters, draft = self.chain.learned, self.plan.layout.draft_file
        try:
            identity = state_identity(self.trunk, draft.file if draft else None, stamps, drafters, self._settings)
        except (GgtoolError, OSError) as error:
            return log.warning("the prompt cache on disk is off: %s", error)
        folder = folder_for(identity, self.trunk, max_bytes)
        self._disk = DiskCache(Store(folder, identity, self.trunk, drafters, self.cache))

    def watch_for_slowdown(self) -> None:
        """Time a pass, and warn later if decoding falls far behind it. Call before the first request."""
        self._rounds.slowdown = SlowdownWatch(self.trunk, time_narrow_pass(self.trunk))

    def emit_in_batches(self, seconds: float) -> None:
        """Let a reply's tokens gather for about this long before they are emitted."""
        self._rounds.publisher.batch_seconds = seconds

    @property
    def max_draft(self) -> int:
        return max(self.plan.layout.drafts.values(), default=0)

    def status(self) -> Status:
        with self._arrival:
            slots = [SlotStatus.of(slot, self.capacity.vram_cells) for slot in self._slots]
            n_waiting, totals = sum(not job.is_over for job in self._waiting), self._totals
            for job in (slot.job for slot in self._slots if slot.job and slot.job.is_over):
                totals += job.timings
        n_processing = sum(slot.is_processing for slot in slots)
        return Status(slots, totals, self._rounds.n_passes, n_processing, n_waiting, self._rounds.counts)

    @property
    def is_idle(self) -> bool:
        with self._arrival:
            jobs = [slot.job for slot in self._slots if slot.job] + self._waiting
        return all(job.is_over for job in jobs) and not self._calls

    def _slot(self, index: int) -> Slot:
        if not 0 <= index < len(self._slots):
            raise RequestError("id_slot", f"there is no slot {index}; they are 0 to {len(self._slots) - 1}")
        return self._slots[index]

    def check(self, request: Request) -> None:
        if not request.prompt:
            raise RequestError("prompt", "it is empty")
        if len(request.prompt) >= self.capacity.n_positions:
            raise ContextExceededError(len(request.prompt), self.capacity.n_positions)
        if request.images and self.images is None:
            raise RequestError("prompt", "it has images, and no image encoder is loaded; start with --mmproj FILE")
        if request.images and request.scores_prompt:
            raise RequestError("prompt", "it has images, whose tokens have no log-probabilities")
        text = [token for token in request.prompt if token != IMAGE_ROW] if request.images else request.prompt
        check_tokens("prompt", text, self.arch.n_vocab)
        biases = request.sampling.logit_bias
        check_tokens("logit_bias", biases, self.arch.n_vocab)
        banned = {token for token, bias in biases.items() if bias == -math.inf}
        if len(banned | (self.tokenizer.end_ids if request.sampling.ignore_eos else set())) == self.arch.n_vocab:
            raise RequestError("logit_bias", "it bans every token")
        if request.slot is not None:
            self._slot(request.slot)

    def submit(self, request: Request, emit: Callable[[Event], None]) -> Job:
        """Queue a request. `emit` is called on the engine's thread, and last with Done or Failed."""
        self.check(request)
        return self.enqueue(request, emit)

    def enqueue(self, request: Request, emit: Callable[[Event], None]) -> Job:
        """Submit a request that has passed `check`."""
        placed = place_images(request) if request.images else []
        if self.images and placed:
            request = self.images.identified(request, placed)
        job = Job(request, emit, self.tokenizer, self.capacity.n_positions, placed)
        with self._arrival:
            self._refuse_if_aborted()
            status = self.status()
            if status.n_processing + status.n_waiting >= len(self._slots) + self._settings.max_queue:
                raise QueueFullError(self._settings.max_queue)
            self._waiting.append(job)
            self._arrival.notify()
        return job

    def call(self, action: Callable[[], T]) -> Future[T]:
        """Run `action` on the engine's thread, between rounds."""
        future: Future[T] = Future()
        with self._arrival:
            self._refuse_if_aborted()
            self._calls.append((action, future))
            self._arrival.notify()
        return future

    def generate(self, request: Request) -> Iterator[Token | Done]:
        """Run one request on the calling thread."""
        events: deque[Event] = deque()
        job = self.submit(request, events.append)
        try:
            while events or not job.is_over:
                if not events:
                    self.step()
                elif isinstance(event := events.popleft(), Failed):
                    raise event.error
                elif isinstance(event, Token | Done):
                    yield event
        finally:
            job.cancel()
            self.flush()

    def _refuse_if_aborted(self) -> None:
        if self._aborted_for:
            raise self._aborted_for

    def abort(self, error: GgtoolError) -> None:
        """Fail every request and call that is running or waiting, or was on its way."""
        with self._arrival:
            self._aborted_for = error
            jobs, self._waiting = [slot.job for slot in self._slots if slot.job] + self._waiting, []
        for job in jobs:
            if not job.is_over:
                job.fail(error)
        while self._calls:
            future = self._calls.popleft()[1]
            if not future.done() and (future.running() or future.set_running_or_notify_cancel()):
                future.set_exception(error)

    def flush(self) -> None:
        """Finish writing the prompt cache to disk. Call before the process ends, or stops calling `step`."""
        if self._disk:
            with suppress(GgtoolError):  # such as a lost GPU
                self._release()
                self._disk.flush()

    def step(self, wait_seconds: float = 0) -> None:
        """Run one round. With nothing to do, first wait up to `wait_seconds` for a request."""
        self._release()
        if wait_seconds and not any(slot.job for slot in self._slots):
            with self._arrival:
                if self.is_idle:
                    self._arrival.wait(_POLL_SECONDS if self._disk and self._disk.has_backlog else wait_seconds)
        try:
            self._work()
        except BaseException:
            if self._disk:
                self._disk.distrust()
            raise

    def _work(self) -> None:
        while self._calls:
            action, future = self._calls[0]  # it stays there for `abort`, should Ctrl-C cut it short
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(action())
                except (GgtoolError, OSError) as error:
                    future.set_exception(error)
            self._calls.popleft()
        if self._waiting:
            self._admit()
        for slot in self._disk.advance() if self._disk else ():
            self._start(slot)
        if busy := list(filter(self._make_ready, self._slots)):
            self.reply_share.step(busy, self._take_turn)
        elif self._disk:
            self._disk.await_read(_POLL_SECONDS)

    def _make_ready(self, slot: Slot) -> bool:
        """Make room for a slot's next round, and return whether it can take part in one."""
        if slot.job is None:
            return False
        try:
            self.cache.make_room(slot, len(slot.consumed) + self.capacity.max_rows)
        except DiskFullError as error:
            slot.job.fail(error)
        return not (slot.job.is_over or self._is_resuming(slot))

    def _is_resuming(self, slot: Slot) -> bool:
        return self._disk is not None and self._disk.is_resuming(slot)

    def _take_turn(self, slots: Sequence[Slot]) -> None:
        take_turn(self.images.ready(slots) if self.images else slots, self._rounds.run)

    def _release(self) -> None:
        for slot in self._slots:
            if slot.job and slot.job.is_over:
                self._rounds.publisher.jobs.discard(slot.job)  # or an idle engine would keep its prompt and images
                if slot.job.request.release:
                    slot.job.request.release()
                for drafter in self.chain.learned:
                    drafter.settle(slot)
                if self._disk:
                    self._disk.end(slot)
                with self._arrival:
                    self._totals, slot.job = self._totals + slot.job.timings, None

    def _admit(self) -> None:
        with self._arrival:
            waiting = self._waiting = [job for job in self._waiting if not job.is_over]
            waiting = waiting.copy()
        for job in waiting:
            if free := [slot for slot in self._slots if slot.job is None and job.request.slot in (None, slot.index)]:
                if job.request.scores_prompt:
                    self._scorer.begin(job)
                try:
                    slot = self.cache.place(job, free)
                except DiskFullError as error:
                    job.fail(error)
                    continue
                with self._arrival:
                    self._waiting.remove(job)
                    slot.job = job
                if self._disk:
                    self._disk.begin(slot)
                if not self._is_resuming(slot):
                    self._start(slot)

    def _start(self, slot: Slot) -> None:
        job = slot.running
        log.debug(
            "slot %d starts a prompt of %d tokens, %d of them cached, with seed %d",
            *(slot.index, len(job.tokens), len(slot.consumed), job.sampler.seed),
        )
        self.chain.begin(slot)
        job.start(slot.index, len(slot.consumed))

    def _idle_slot(self, index: int) -> Slot:
        self._release()
        if (slot := self._slot(index)).job:
            raise RequestError("id_slot", f"slot {index} is busy")
        return slot

    def save_slot(self, index: int, path: Path, owner: str = "") -> tuple[int, int]:
        """Save a slot to a file, and return the tokens and bytes written."""
        slot = self._idle_slot(index)
        if slot.consumed and slot.owner != owner:
            raise RequestError("id_slot", f"slot {index} holds a conversation of another API key")
        self._files.save(slot, path)
        return len(slot.consumed), path.stat().st_size

    def restore_slot(self, index: int, path: Path, owner: str = "") -> tuple[int, int]:
        """Restore a slot, and return the tokens and bytes read. A state from other settings is computed again first.

        The file has no pixels, so that goes only as far as the first image.
        """
        slot = self._idle_slot(index)
        if self._disk:
            self._disk.leave(slot)
        tokens, slot.owner = self._files.restore(slot, path), owner
        if not slot.consumed and (text := list(takewhile(FIRST_IMAGE_ID.__gt__, tokens))):
            request = Request(text, max_tokens=0, slot=index, owner=owner)
            job = Job(request, lambda _: None, self.tokenizer, len(tokens) + 1)
            with self._arrival:
                self._waiting.insert(0, job)
        return len(tokens), path.stat().st_size

    def erase_slot(self, index: int) -> tuple[int, Future[None] | None]:
        """Return the tokens that it held, and with a cache on disk the future of their removal from there."""
        slot = self._idle_slot(index)
        n_tokens = len(slot.consumed)
        self.cache.erase(slot)
        self._scorer.forget()
        return n_tokens, self._disk.erase(slot) if self._disk else None
