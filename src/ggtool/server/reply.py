"""What each API's reply has in common: a request's choices, one after another, as events or as a whole."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import TypeVar

from ggtool.chat.turn import Turn
from ggtool.engine.request import Done, Progress, Timings, Token
from ggtool.engine.status import added
from ggtool.errors import RequestError
from ggtool.resolve.text_model import TextModel
from ggtool.server.bodies import MAX_CHOICES, GenerationBody
from ggtool.server.errors import describe
from ggtool.server.wire import Json
from ggtool.text.grammars.matcher import matcher_for

Update = Progress | Token | Done
T = TypeVar("T")


def _reseeded(turn: Turn, index: int) -> Turn:
    sampling = turn.request.sampling
    seed = sampling.seed if sampling.seed == -1 else (sampling.seed + index) % 2**64
    return replace(turn, request=replace(turn.request, sampling=replace(sampling, seed=seed))) if index else turn


class Reply(ABC):
    """It is made where the request is prepared, which may be a worker, and keeps little of the body."""

    names_events = False  # each message's `type` is also the name of its server-sent event
    last_line = b""

    def __init__(self, model: TextModel, body: GenerationBody, turns: Sequence[Turn]) -> None:
        """`turns` has one for each prompt."""
        self.is_stream, self.adds_timings = bool(body.stream), bool(body.timings_per_token)
        self.wants_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._n_each = body.n or 1
        if len(turns) * self._n_each > MAX_CHOICES:
            raise RequestError("prompt", f"it asks for more than the limit of {MAX_CHOICES} choices")
        self.turns = [_reseeded(turn, at % self._n_each) for at, turn in enumerate(self.for_each_choice(turns))]
        self.index = 0  # of the choice that is being written
        self.tokens: list[list[Token]] = [[] for _ in self.turns]  # a stream keeps none
        self.dones: list[Done] = []
        if grammar := turns[0].answer.grammar:
            matcher_for(model.masks, grammar)  # to refuse it before any stream

    def for_each_choice(self, by_prompt: Iterable[T]) -> list[T]:
        return [item for item in by_prompt for _ in range(self._n_each)]

    @property
    def is_complete(self) -> bool:
        return len(self.dones) == len(self.turns)

    @property
    def timings(self) -> Timings:
        return reduce(added, (done.timings for done in self.dones))

    def openai_usage(self) -> Json:
        """A prompt counts once, however many choices share it."""
        prompts = reduce(added, (done.timings for done in self.dones[:: self._n_each]))
        n_prompt, n_completion = prompts.n_cached + prompts.n_prompt, self.timings.n_predicted
        return {
            "prompt_tokens": n_prompt,
            "completion_tokens": n_completion,
            "total_tokens": n_prompt + n_completion,
            "prompt_tokens_details": {"cached_tokens": prompts.n_cached},
        }

    def take(self, event: Update) -> list[Json]:
        """A whole reply takes the events too, so that it cannot differ from its stream."""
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
        """Of a choice."""
        return ()

    def ping(self) -> Json | None:
        """What fills a silence. None is a comment."""
        return None

    @abstractmethod
    def chunks(self, event: Update) -> Iterable[Json]: ...

    @abstractmethod
    def whole(self) -> object: ...

    def failure(self, error: Exception) -> Json:
        """The last message of a stream that fails."""
        return {"error": describe(error)}
