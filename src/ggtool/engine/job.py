"""A request in progress: its tokens so far, and when it is over."""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

from ggtool.backends.extents import Bytes
from ggtool.engine.prefix import shared_length
from ggtool.engine.request import Done, Event, Failed, MaskPendingError, Progress, Request, StopReason, Timings, Token
from ggtool.engine.sampler import Sampler, sampled_distribution
from ggtool.errors import GgtoolError, RequestError
from ggtool.models.chooser import Choice, Mask, Rule
from ggtool.models.image_rows import PlacedImage
from ggtool.text.stream import LineLimits, TextStream
from ggtool.text.tokenizer import Tokenizer

MAX_CREDIT = 0.1  # the most seconds of host time that a job can save up; see `run/fairness.py`
_TOP_SECONDS = 1e-6  # about what a pass spends on ranking and reading one log-probability
_ids = itertools.count()


class Job:
    def __init__(
        self,
        request: Request,
        emit: Callable[[Event], None],
        tokenizer: Tokenizer,
        n_ctx: int,
        images: Sequence[PlacedImage] = (),
    ) -> None:
        self.id = next(_ids)
        self.request = request
        self.tokens = list(request.prompt)  # then the reply
        self.images = images
        self.sampler = Sampler(request.sampling, tokenizer)
        self.end_ids = tokenizer.end_ids
        self.timings = Timings()
        self.is_over = False
        self.credit = MAX_CREDIT
        self.held_logits: Bytes | None = None  # of its next token, while it waits for a mask that missed its round
        # The most tokens that the prompt cache may supply. The last one is always read, for its logits.
        self.max_reused = len(self.tokens) - 1
        self.emit = emit
        self._tokenizer = tokenizer
        self._text = TextStream(request.stop, request.stop_after)
        has_limits = request.min_indent > 0 or request.max_seconds > 0
        self._lines = LineLimits(request.min_indent, request.max_seconds) if has_limits else None
        self._undecoded: deque[tuple[int, Choice]] = deque()
        self._unpublished: deque[Token] = deque()
        self._masks: list[Mask | None] = []  # of its next token, and after each token of `_masked_draft`
        self._masked_draft: list[int] = []
        self._has_draft_failed = False  # the constraint raised an error somewhere in a draft from here
        room = n_ctx - len(request.prompt)
        self._max_tokens = min(room, request.max_tokens) if request.max_tokens >= 0 else room
        self._limit_reason: StopReason = "limit" if self._max_tokens == request.max_tokens else "context"
        self._slot = -1
        self._phase_start = 0.0

    @property
    def n_wanted(self) -> int:
        return self._max_tokens - self.timings.n_predicted

    @property
    def is_decoding(self) -> bool:
        return self.timings.n_predicted > 0

    def ask_for_masks(self, draft: list[int]) -> futures.Future[Any] | None:
        """Get the masks along `draft` from the constraint, or else return the future after which to ask again."""
        draft = [] if self._has_draft_failed else draft
        is_known = self._masks and self._masked_draft[: len(draft)] == draft
        if (constraint := self.request.constraint) is None or self.is_over or is_known:
            return None
        try:
            self._masks, self._masked_draft = constraint.masks(draft), draft.copy()
        except MaskPendingError as pending:
            return pending.future
        except GgtoolError as error:
            if not draft:
                self.fail(error)
            self._has_draft_failed = True  # the error counts only once the reply gets there
            return self.ask_for_masks([])
        return None

    def masks(self, draft: list[int]) -> list[Mask | None]:
        """Return the next token's mask, and one after each token of `draft` for as long as they are allowed.

        It waits no longer than its credit lasts, and then returns only those that it has, which may be none.
        """
        if self.request.constraint is None:
            return [None] * (len(draft) + 1)
        while future := self.ask_for_masks(draft):
            start = time.perf_counter()
            has_come = futures.wait([future], max(0, self.credit)).done
            self.credit -= time.perf_counter() - start
            if not has_come:
                break
        return self._masks[: shared_length(self._masked_draft, draft) + 1]

    def is_ready(self) -> bool:
        """Whether it can take part in a round. One whose mask was late must have that first."""
        return (self.held_logits is None or bool(self.masks([]))) and not self.is_over

    def rule(self, draft: Sequence[int], n_top: int = 0, mask: Mask | None = None) -> Rule:
        """Return the rule for the token after its own and then `draft`, and pay for the time that this takes."""
        if not self.sampler.has_penalties:  # such a rule takes less time than timing it would
            return self.sampler.rule(self.tokens, draft, n_top, mask)
        start = time.thread_time()
        rule = self.sampler.rule(self.tokens, draft, n_top, mask)
        self.credit -= time.thread_time() - start
        return rule

    def cancel(self) -> None:
        """End the job, from any thread. The slot is free after the pass that is running."""
        self.is_over = True

    def start(self, slot: int, n_cached: int) -> None:
        self._slot, self._phase_start = slot, time.perf_counter()
        self.timings.n_cached = n_cached
        self.report_progress(n_cached)
        self.ask_for_masks([])  # so that a grammar is compiled while the prompt is read

    def report_progress(self, n_processed: int) -> None:
        self.timings.n_prompt = n_processed - self.timings.n_cached
        if self.request.report_progress:
            seconds = time.perf_counter() - self._phase_start
            self.emit(Progress(len(self.request.prompt), self.timings.n_cached, n_processed, seconds))

    def fail(self, error: GgtoolError) -> None:
        self.publish()
        self.is_over = True
        self.emit(Failed(error))

    def fail_as_not_finite(self, position: int) -> None:
        self.fail(GgtoolError(f"the model's logits at position {position} are not finite; its weights may be corrupt"))

    def _fail_for_lack_of_token(self, choice: Choice) -> None:
        position = len(self.tokens)
        if not math.isfinite(choice.logprob):
            return self.fail_as_not_finite(position)
        self.fail(RequestError("logit_bias", f"it bans every token that the grammar allows at position {position}"))

    def _finish(self, reason: StopReason) -> None:
        self.publish()
        self.is_over = True
        self.emit(Done(reason, self._text.stop_found, self._slot, self.sampler.seed, self.timings))

    def take(self, choice: Choice) -> None:
        """Add the trunk's next token to the reply. `publish` emits it later, unless it is the first or the last."""
        if not (self.request.stop or self.request.constraint or choice.top):
            return self._take(choice)  # this takes less time than timing it would
        start = time.thread_time()
        self._take(choice)
        self.credit -= time.thread_time() - start + len(choice.top) * _TOP_SECONDS

    def _take(self, choice: Choice) -> None:
        now, timings = time.perf_counter(), self.timings
        if timings.n_predicted == 0:
            timings.prompt_seconds, self._phase_start = now - self._phase_start, now
        timings.predicted_seconds = now - self._phase_start
        if self.n_wanted == 0:
            return self._finish("limit")
        if (token := choice.token) is None:
            return self._fail_for_lack_of_token(choice)
        if n_top := self.request.n_sampled_probs:
            rule = self.sampler.rule(self.tokens, mask=self._masks[0] if self._masks else None)
            choice = sampled_distribution(rule, choice, n_top)
        if self.request.constraint:
            try:
                token = token if (other := self.request.constraint.accept(token)) is None else other
            except GgtoolError as error:
                return self.fail(error)
            follows_draft = self._masked_draft[:1] == [token] and token == choice.token
            self._masks, self._masked_draft = self._masks[1:] if follows_draft else [], self._masked_draft[1:]
            self._has_draft_failed = False

        self.tokens.append(token)
        timings.n_predicted += 1
        self._undecoded.append((token, choice))
        is_end = token in self.end_ids
        if (is_last := is_end or self.n_wanted == 0) or self.request.stop or self._lines:
            self._decode(is_last)
        if self._lines and self._lines.is_reached:
            self._finish("limit")
        elif self._text.stop_found is not None:
            self._finish("word")
        elif is_last:
            self._finish("eos" if is_end else self._limit_reason)
        elif timings.n_predicted == 1:
            self.publish()

    def _decode(self, is_last: bool = False) -> None:
        """Turn the tokens that were taken into text."""
        while self._undecoded:
            token, choice = self._undecoded.popleft()
            piece = b"" if token in self.end_ids else self._tokenizer.piece(token, show_control=False)
            text = self._text.push(piece, is_last=is_last and not self._undecoded)
            text = self._lines.cut(text, self.timings.predicted_seconds) if self._lines else text
            self._unpublished.append(Token(token, text, choice.logprob, choice.top))

    def publish(self) -> None:
        """Emit the tokens that were taken."""
        self._decode()
        while self._unpublished:
            self.emit(self._unpublished.popleft())
