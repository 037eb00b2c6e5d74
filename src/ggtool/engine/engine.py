"""Requests in, events out: the queue, the slots, and a round at each step."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from ggtool.engine.assembly import Models
from ggtool.engine.cache.prompt_cache import PromptCache
from ggtool.engine.cache.slot_file import SlotFiles
from ggtool.engine.drafting.chain import Chain
from ggtool.engine.job import Job
from ggtool.engine.plan import Plan
from ggtool.engine.request import ContextExceededError, Done, Event, Failed, QueueFullError, Request, Timings, Token
from ggtool.engine.round import Rounds
from ggtool.engine.settings import EngineSettings
from ggtool.engine.slot import Slot
from ggtool.engine.status import SlotStatus, Status, added
from ggtool.errors import GgtoolError, RequestError
from ggtool.text.tokenizer import Tokenizer

T = TypeVar("T")


class Engine:
    """`submit`, `call`, `status` and `is_idle` may be used from any thread. Everything else belongs to one."""

    def __init__(self, models: Models, tokenizer: Tokenizer, plan: Plan, settings: EngineSettings) -> None:
        self.models, self.trunk, self.tokenizer, self.plan = models, models.trunk, tokenizer, plan
        recorder = models.trunk.recorder
        self.arch, self.backend, self.capacity = recorder.arch, recorder.backend, recorder.capacity
        self.chain = Chain(models, plan.layout, settings)
        self._slots = [Slot(index) for index in range(self.capacity.n_slots)]
        self.cache = PromptCache(
            self.trunk, self.chain.learned, self._slots, tokenizer.end_ids, plan.cache_bytes, settings.max_checkpoints
        )
        self._rounds = Rounds(self.trunk, self.chain, self.cache, plan.layout.prefill_rows)
        self._max_queue = settings.max_queue
        self._totals = Timings()
        self._arrival = threading.Condition()  # guards the next two, and which job a slot has
        self._waiting: list[Job] = []
        self._calls: deque[tuple[Callable[[], Any], Future[Any]]] = deque()

    @property
    def drafting(self) -> str:
        """In words, for the log."""
        return str(self.chain)

    @property
    def max_draft(self) -> int:
        return max(self.plan.layout.drafts.values(), default=0)

    def status(self) -> Status:
        with self._arrival:
            slots = [SlotStatus.of(slot, self.capacity.vram_cells) for slot in self._slots]
            n_waiting, totals = sum(not job.is_over for job in self._waiting), self._totals
            for job in (slot.job for slot in self._slots if slot.job and slot.job.is_over):
                totals = added(totals, job.timings)
        return Status(slots, totals, self._rounds.n_passes, sum(slot.is_processing for slot in slots), n_waiting)

    @property
    def is_idle(self) -> bool:
        status = self.status()
        return not (status.n_processing or status.n_waiting or self._calls)

    def check_tokens(self, field: str, tokens: Sequence[int]) -> None:
        for token in tokens:
            if not 0 <= token < self.arch.n_vocab:
                raise RequestError(field, f"token id {token} is outside the vocabulary of {self.arch.n_vocab}")

    def check_prompt_text(self, text: str) -> None:
        """Before it is tokenized, which for megabytes would take seconds and gigabytes."""
        if n_tokens := self.tokenizer.estimate_if_over(text, self.capacity.n_positions):
            raise ContextExceededError(n_tokens, self.capacity.n_positions)

    def _slot(self, index: int) -> Slot:
        if not 0 <= index < len(self._slots):
            raise RequestError("id_slot", f"there is no slot {index}; they are 0 to {len(self._slots) - 1}")
        return self._slots[index]

    def _check(self, request: Request) -> None:
        if not request.prompt:
            raise RequestError("prompt", "it is empty")
        if len(request.prompt) >= self.capacity.n_positions:
            raise ContextExceededError(len(request.prompt), self.capacity.n_positions)
        self.check_tokens("prompt", request.prompt)
        biases = request.sampling.logit_bias
        self.check_tokens("logit_bias", list(biases))
        banned = {token for token, bias in biases.items() if bias == -math.inf}
        if len(banned | (self.tokenizer.end_ids if request.sampling.ignore_eos else set())) == self.arch.n_vocab:
            raise RequestError("logit_bias", "it bans every token")
        if request.slot is not None:
            self._slot(request.slot)

    def submit(self, request: Request, emit: Callable[[Event], None]) -> Job:
        """Queue a request. `emit` is called on the engine's thread, and last with Done or Failed."""
        self._check(request)
        job = Job(request, emit, self.tokenizer, self.capacity.n_positions)
        with self._arrival:
            status = self.status()
            if status.n_processing + status.n_waiting >= len(self._slots) + self._max_queue:
                raise QueueFullError(self._max_queue)
            self._waiting.append(job)
            self._arrival.notify()
        return job

    def call(self, action: Callable[[], T]) -> Future[T]:
        """Run `action` on the engine's thread, between rounds."""
        future: Future[T] = Future()
        with self._arrival:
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

    def abort(self, problem: str) -> None:
        """Fail every request and call that is running or waiting."""
        with self._arrival:
            jobs, self._waiting = [slot.job for slot in self._slots if slot.job] + self._waiting, []
        for job in jobs:
            if not job.is_over:
                job.fail(GgtoolError(problem))
        while self._calls:
            if (future := self._calls.popleft()[1]).set_running_or_notify_cancel():
                future.set_exception(GgtoolError(problem))

    def step(self, wait_seconds: float = 0) -> None:
        """One round. With nothing to do, first wait that long for a request."""
        self._release()
        with self._arrival:
            if wait_seconds and self.is_idle:
                self._arrival.wait(wait_seconds)
        while self._calls:
            action, future = self._calls.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(action())
                except (GgtoolError, OSError) as error:
                    future.set_exception(error)
        self._admit()
        if busy := [slot for slot in self._slots if slot.job]:
            self._rounds.run(busy)

    def _release(self) -> None:
        for slot in self._slots:
            if slot.job and slot.job.is_over:
                for drafter in self.chain.learned:
                    drafter.settle(slot)
                with self._arrival:
                    self._totals, slot.job = added(self._totals, slot.job.timings), None

    def _admit(self) -> None:
        with self._arrival:
            waiting = self._waiting = [job for job in self._waiting if not job.is_over]
            waiting = waiting.copy()
        for job in waiting:
            if free := [slot for slot in self._slots if slot.job is None and job.request.slot in (None, slot.index)]:
                slot = self.cache.place(job, free)
                with self._arrival:
                    self._waiting.remove(job)
                    slot.job = job
                self.chain.begin(slot)
                job.start(slot.index, len(slot.consumed))

    def _idle_slot(self, index: int) -> Slot:
        self._release()
        if (slot := self._slot(index)).job:
            raise RequestError("id_slot", f"slot {index} is busy")
        return slot

    def save_slot(self, index: int, path: Path) -> tuple[int, int]:
        """Returns the tokens and bytes written."""
        slot = self._idle_slot(index)
        SlotFiles(self.trunk, self.cache).save(slot, path)
        return len(slot.consumed), path.stat().st_size

    def restore_slot(self, index: int, path: Path) -> tuple[int, int]:
        """Returns the tokens and bytes read. A state from other settings is made again, ahead of every request."""
        slot = self._idle_slot(index)
        tokens = SlotFiles(self.trunk, self.cache).restore(slot, path)
        if tokens and not slot.consumed:
            job = Job(Request(tokens, max_tokens=0, slot=index), lambda _: None, self.tokenizer, len(tokens) + 1)
            with self._arrival:
                self._waiting.insert(0, job)
        return len(tokens), path.stat().st_size

    def erase_slot(self, index: int) -> int:
        """Returns the tokens that it held."""
        slot = self._idle_slot(index)
        n_tokens = len(slot.consumed)
        self.cache.erase(slot)
        return n_tokens
