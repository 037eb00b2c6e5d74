"""A request in progress: its tokens so far, and when it is over."""

import itertools
import math
import time
from collections.abc import Callable, Sequence

from ggtool.engine.request import Done, Event, Failed, Progress, Request, StopReason, Timings, Token
from ggtool.engine.sampler import Sampler
from ggtool.errors import GgtoolError, RequestError
from ggtool.models.chooser import Choice, Mask, Rule
from ggtool.text.stream import TextStream
from ggtool.text.tokenizer import Tokenizer

_ids = itertools.count()


class Job:
    def __init__(self, request: Request, emit: Callable[[Event], None], tokenizer: Tokenizer, n_ctx: int) -> None:
        self.id = next(_ids)
        self.request = request
        self.tokens = list(request.prompt)  # then the reply
        self.sampler = Sampler(request.sampling, tokenizer.end_ids)
        self.end_ids = tokenizer.end_ids
        self.timings = Timings()
        self.is_over = False
        self._emit = emit
        self._tokenizer = tokenizer
        self._text = TextStream(request.stop, request.stop_after)
        self._masks: dict[tuple[int, ...], Mask | None] = {}  # by draft: the drafter and the trunk both ask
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

    def _mask(self, draft: Sequence[int]) -> Mask | None:
        if self.request.constraint is None or self.is_over:
            return None
        if (key := tuple(draft)) not in self._masks:
            try:
                self._masks[key] = self.request.constraint.mask(draft)
            except GgtoolError as error:
                self.fail(error)
                return None
        return self._masks[key]

    def rule(self, draft: Sequence[int], n_top: int = 0) -> Rule:
        """For the token after its own and then `draft`."""
        return self.sampler.rule(self.tokens, draft, n_top, self._mask(draft))

    def cancel(self) -> None:
        """From any thread. The slot is free after the pass that is running."""
        self.is_over = True

    def start(self, slot: int, n_cached: int) -> None:
        self._slot, self._phase_start = slot, time.perf_counter()
        self.timings.n_cached, self.timings.n_prompt = n_cached, len(self.tokens) - n_cached
        self.report_progress(n_cached)

    def report_progress(self, n_processed: int) -> None:
        if self.request.report_progress:
            seconds = time.perf_counter() - self._phase_start
            self._emit(Progress(len(self.request.prompt), self.timings.n_cached, n_processed, seconds))

    def fail(self, error: GgtoolError) -> None:
        self.is_over = True
        self._emit(Failed(error))

    def _refusal(self, choice: Choice) -> GgtoolError:
        if math.isfinite(choice.logprob):
            return RequestError(
                "logit_bias", f"it bans every token that the grammar allows at position {len(self.tokens)}"
            )
        return GgtoolError(
            f"the model's logits at position {len(self.tokens)} are not finite; its weights may be corrupt"
        )

    def _finish(self, reason: StopReason) -> None:
        self.is_over = True
        self._emit(Done(reason, self._text.stop_found, self._slot, self.sampler.seed, self.timings))

    def take(self, choice: Choice) -> None:
        """Add the trunk's next token to the reply."""
        now, timings = time.perf_counter(), self.timings
        if timings.n_predicted == 0:
            timings.prompt_seconds, self._phase_start = now - self._phase_start, now
        timings.predicted_seconds = now - self._phase_start
        if self.n_wanted == 0:
            return self._finish("limit")
        if (token := choice.token) is None:
            return self.fail(self._refusal(choice))
        if self.request.constraint:
            self._masks.clear()
            try:
                self.request.constraint.accept(token)
            except GgtoolError as error:
                return self.fail(error)

        self.tokens.append(token)
        timings.n_predicted += 1
        is_end = token in self.end_ids
        piece = b"" if is_end else self._tokenizer.piece(token, show_control=False)
        text = self._text.push(piece, is_last=is_end or self.n_wanted == 0)
        self._emit(Token(token, text, choice.logprob, choice.top))
        if self._text.stop_found is not None:
            self._finish("word")
        elif is_end or self.n_wanted == 0:
            self._finish("eos" if is_end else self._limit_reason)
