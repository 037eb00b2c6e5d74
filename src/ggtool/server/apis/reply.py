"""The base class of every API's reply: a request's choices, one after another, as events or as a whole."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from ggtool.engine.request import Done, Progress, Timings, Token
from ggtool.errors import RequestError
from ggtool.prompting.prepared import PreparedRequest
from ggtool.resolve.text_model import TextModel
from ggtool.server.apis.bodies import MAX_CHOICES, GenerationBody
from ggtool.server.apis.errors import describe
from ggtool.server.apis.wire import Json
from ggtool.text.grammars.matcher import matcher_for

Update = Progress | Token | Done
T = TypeVar("T")


def _reseeded(prepared: PreparedRequest, index: int) -> PreparedRequest:
    sampling = prepared.request.sampling
    seed = sampling.seed if sampling.seed == -1 else (sampling.seed + index) % 2**64
    return replace(prepared, request=replace(prepared.request, sampling=replace(sampling, seed=seed)))


class Reply(ABC):
    """Turns the engine's events into one API's messages. A message's `type` also names its server-sent event.

    It is made where the request is prepared, which may be a worker, and so keeps little of the body.
    """

    last_line = b""

    def __init__(self, model: TextModel, body: GenerationBody, requests: Sequence[PreparedRequest]) -> None:
        """`requests` has one for each prompt."""
        self.is_stream, self.adds_timings = bool(body.stream), bool(body.timings_per_token)
        self.wants_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._n_each = body.n or 1
        if len(requests) * self._n_each > MAX_CHOICES:
            raise RequestError("prompt", f"it asks for more than the limit of {MAX_CHOICES} choices")
        self.requests = [_reseeded(each, at % self._n_each) for at, each in enumerate(self.for_each_choice(requests))]
        self.index = 0  # of the choice that is being written
        self.tokens: list[list[Token]] = [[] for _ in self.requests]  # a stream keeps none
        self.dones: list[Done] = []
        if grammar := requests[0].answer.grammar:
            matcher_for(model.masks, grammar)  # to refuse it before any stream

    def for_each_choice(self, by_prompt: Iterable[T]) -> list[T]:
        return [item for item in by_prompt for _ in range(self._n_each)]

    @property
    def is_complete(self) -> bool:
        return len(self.dones) == len(self.requests)

    @property
    def timings(self) -> Timings:
        return sum((done.timings for done in self.dones), Timings())

    def openai_usage(self) -> Json:
        """Count the tokens. A prompt counts once, however many choices share it."""
        prompts = sum((done.timings for done in self.dones[:: self._n_each]), Timings())
        n_prompt, n_completion = prompts.n_cached + prompts.n_prompt, self.timings.n_predicted
        return {
            "prompt_tokens": n_prompt,
            "completion_tokens": n_completion,
            "total_tokens": n_prompt + n_completion,
            "prompt_tokens_details": {"cached_tokens": prompts.n_cached},
        }

    def take(self, event: Update) -> list[Json]:
        """Return an event's messages. A whole reply takes the events too, so it cannot differ from its stream."""
        if isinstance(event, Done):
            self.dones.append(event)
        elif isinstance(event, Token) and not self.is_stream:
            self.tokens[self.index].append(event)
        messages = list(self.chunks(event))
        if isinstance(event, Done) and not self.is_complete:
            self.index += 1
            messages += self.start()
        return messages

    def start(self) -> Iterable[Json]:
        """Return the messages that begin a choice."""
        return ()

    def ping(self) -> Json | None:
        """Return the message that fills a silence, or None for a comment."""
        return None

    @abstractmethod
    def chunks(self, event: Update) -> Iterable[Json]: ...

    @abstractmethod
    def whole(self) -> object: ...

    def failure(self, error: Exception) -> Json:
        """Return the last message of a stream that fails."""
        return {"error": describe(error)}
