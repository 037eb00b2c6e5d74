"""The generation loop. Each step drafts, runs the trunk once over every slot, and keeps what agrees."""

import math
import queue
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from ggtool.engine.job import Job
from ggtool.engine.mtp_drafter import MtpDrafter
from ggtool.engine.plan import Plan
from ggtool.engine.request import ContextExceededError, Done, Event, Failed, Request, Token
from ggtool.engine.slot import Slot
from ggtool.errors import RequestError
from ggtool.models.batch import Span
from ggtool.models.chooser import Choice, Rule
from ggtool.models.trunk import Trunk
from ggtool.text.tokenizer import Tokenizer


class Engine:
    """`submit` may be called from any thread. Everything else belongs to one."""

    def __init__(self, trunk: Trunk, drafter: MtpDrafter | None, tokenizer: Tokenizer, plan: Plan) -> None:
        self.trunk = trunk
        self.drafter = drafter
        self.tokenizer = tokenizer
        self.arch = trunk.recorder.arch
        self.backend = trunk.recorder.backend
        self.capacity = trunk.recorder.capacity
        self.plan = plan
        # Recurrent state cannot be cut back, and a draft head needs the hidden state at the cut.
        self._can_rewind = not any(self.arch.recurrent) and drafter is None
        self._slots = [Slot(index) for index in range(self.capacity.n_slots)]
        self._waiting: queue.SimpleQueue[Job] = queue.SimpleQueue()

    @property
    def drafting(self) -> str:
        """In words, for the log."""
        return f"MTP drafts of {self.drafter.length}" if self.drafter else "no drafting"

    def check_tokens(self, field: str, tokens: Sequence[int]) -> None:
        for token in tokens:
            if not 0 <= token < self.arch.n_vocab:
                raise RequestError(field, f"token id {token} is outside the vocabulary of {self.arch.n_vocab}")

    def submit(self, request: Request, emit: Callable[[Event], None]) -> Job:
        """Queue a request. `emit` is called on the engine's thread, and last with Done or Failed."""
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
        job = Job(request, emit, self.tokenizer, self.capacity.n_positions)
        self._waiting.put(job)
        return job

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
                else:
                    yield event
        finally:
            job.cancel()

    def abort(self, problem: str) -> None:
        """Fail every request that is running or waiting."""
        jobs = [slot.job for slot in self._slots if slot.job]
        while not self._waiting.empty():
            jobs.append(self._waiting.get())
        for job in jobs:
            if not job.is_over:
                job.fail(problem)

    def step(self, wait_seconds: float = 0) -> None:
        """One round. With nothing to do, first wait that long for a request."""
        jobs = self._admit(wait_seconds)
        if not jobs:
            return
        decoding = {slot: job for slot, job in jobs.items() if job.timings.n_predicted}
        drafts = self.drafter.draft(decoding) if self.drafter else {}

        spans: dict[Slot, Span] = {}
        rules: list[Rule] = []
        n_prompt_rows = self.plan.layout.prefill_rows
        for slot, job in jobs.items():
            position, draft = len(slot.consumed), drafts.get(slot, [])
            if slot in decoding:
                tokens, n_outputs = [job.tokens[-1], *draft], 1 + len(draft)
            else:
                tokens = job.tokens[position : position + n_prompt_rows]
                n_prompt_rows -= len(tokens)
                n_outputs = int(position + len(tokens) == len(job.tokens))
            if tokens:
                spans[slot] = Span(slot.index, position, tokens, n_outputs, slot.n_kept, n_tentative=len(draft))
                rules += (job.sampler.rule(job.tokens, draft[:row], job.request.n_probs) for row in range(n_outputs))

        choices = iter(self.trunk.run(list(spans.values()), rules))
        for slot, span in spans.items():
            _settle(slot, jobs[slot], span, [next(choices) for _ in range(span.n_outputs)])
        if self.drafter:
            self.drafter.observe(list(spans.values()), list(spans))

    def _admit(self, wait_seconds: float) -> dict[Slot, Job]:
        """Free the slots that are done, fill them from the queue, and return the busy ones."""
        for slot in self._slots:
            if slot.job and slot.job.is_over:
                slot.job = None
        while free := [slot for slot in self._slots if slot.job is None]:
            try:
                job = self._waiting.get(timeout=wait_seconds if len(free) == len(self._slots) else 0)
            except queue.Empty:
                break
            if job.is_over:
                continue
            # The slot that shares the most with the prompt, or else the one with the least to lose.
            reusable = {slot: slot.n_reusable(job, self._can_rewind) for slot in free}
            slot = max(free, key=lambda slot: (reusable[slot], -len(slot.consumed)))
            slot.job = job
            slot.rewind(reusable[slot])
            if self.drafter:
                self.drafter.forget(slot)
            job.start(slot.index, reusable[slot])
        return {slot: slot.job for slot in self._slots if slot.job}


def _settle(slot: Slot, job: Job, span: Span, choices: Sequence[Choice]) -> None:
    """Give the job the trunk's tokens for as long as its draft foretold them."""
    n_certain = len(span.tokens) - span.n_tentative
    draft, n_accepted = span.tokens[n_certain:], 0
    job.timings.n_drafted += len(draft)
    for row, choice in enumerate(choices):
        was_drafted = row < len(draft) and choice.token == draft[row]
        job.timings.n_accepted += was_drafted
        job.take(choice)
        if job.is_over or not was_drafted:
            break
        n_accepted += 1
    slot.consumed += span.tokens[: n_certain + n_accepted]
    slot.n_kept = n_accepted
