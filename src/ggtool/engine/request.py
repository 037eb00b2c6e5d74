"""One request, and the events that answer it. Every API is an adapter onto these."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from ggtool.engine.settings import Sampling
from ggtool.errors import GgtoolError, RequestError
from ggtool.formats.images import Picture
from ggtool.models.chooser import Mask
from ggtool.progress import format_timings


class ContextExceededError(RequestError):
    def __init__(self, n_prompt_tokens: int, n_ctx: int) -> None:
        # Clients compact their history on llama-server's words.
        sizes = f"({n_prompt_tokens} tokens) exceeds the available context size ({n_ctx} tokens)"
        super().__init__("prompt", f"the request {sizes}, and leaves no room for a reply")
        self.n_prompt_tokens = n_prompt_tokens
        self.n_ctx = n_ctx


def check_tokens(field: str, tokens: Collection[int], n_vocab: int) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < n_vocab:
            raise RequestError(field, f"token id {token} is outside the vocabulary of {n_vocab}")


class QueueFullError(GgtoolError):
    def __init__(self, max_queue: int) -> None:
        super().__init__(f"every slot is busy, and the queue of {max_queue} is full")


class MaskPendingError(Exception):
    """A grammar's masks are still being computed in another process. Ask again when `future` is done."""

    def __init__(self, future: Future[Any]) -> None:
        self.future = future


class Constraint(Protocol):
    """Limits a reply's tokens. It runs on the engine's thread, and its GgtoolError fails only its own request."""

    def masks(self, draft: Sequence[int]) -> list[Mask | None]:
        """Return the mask of the next token, and one after each token of `draft` for as long as they are allowed.

        None allows every token. The draft has no end token.
        """

    def accept(self, token: int) -> int | None:
        """Move past a token. If it is an end of turn, this may return another for the reply to take in its place."""


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int = -1  # -1: until the model stops or the context is full
    stop: Sequence[str] = ()
    n_probs: int = 0
    cache_prompt: bool = True
    owner: str = ""  # requests share cached prompts only with those of the same owner, such as an API key's hash
    stop_after: str = ""  # stop strings count only after this text
    min_indent: int = 0  # the reply ends before a line that starts with fewer spaces and tabs
    max_seconds: float = 0  # if set, the reply ends with the line that it is on this long after its first token
    slot: int | None = None  # if set, the request waits for this slot
    constraint: Constraint | None = None
    report_progress: bool = False
    scores_prompt: bool = False  # if set, `Scores` for every prompt token but the first come before the reply
    n_sampled_probs: int = 0  # if set, a token's `top` is this many of the distribution that it was drawn from
    release: Callable[[], None] | None = None  # called on the engine's thread, once it is done with `constraint`
    images: Sequence[Picture] = ()  # in the prompt's order, each with an IMAGE_ROW there for each of its rows


@dataclass(frozen=True)
class Progress:
    """How much of the prompt has been read, in tokens. `processed` includes `cached`."""

    total: int
    cached: int
    processed: int
    seconds: float


@dataclass(frozen=True)
class Scores:
    """The log-probabilities of the prompt's next tokens.

    `rows` has the shape (tokens, 1 + n_probs, 2). Each pair is an id and its log-probability: first those of the
    prompt's own token, and then those of the likeliest tokens in its place, best first.
    """

    rows: NDArray[np.float64]


@dataclass(frozen=True)
class Token:
    """One generated token. `text` can lag behind `id`, by part of a character or a possible start of a stop string."""

    id: int
    text: str
    logprob: float
    top: list[tuple[int, float]]


@dataclass
class Timings:
    n_cached: int = 0
    n_prompt: int = 0  # read so far, not counting the cached ones
    prompt_seconds: float = 0
    n_predicted: int = 0
    predicted_seconds: float = 0  # from the first token, which the prompt's pass gives, to the last
    n_drafted: int = 0
    n_accepted: int = 0
    n_rounds: int = 0  # passes of the trunk after the prompt's

    def __add__(self, other: "Timings") -> "Timings":
        return Timings(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    def report(self) -> dict[str, float]:
        """Return the figures under llama-server's names. A rate with nothing to measure is 0."""
        report: dict[str, float] = {"cache_n": self.n_cached}
        for name, count, n_timed, seconds in (
            ("prompt", self.n_prompt, self.n_prompt, self.prompt_seconds),
            ("predicted", self.n_predicted, self.n_predicted - 1, self.predicted_seconds),
        ):
            is_measured = n_timed > 0 and seconds > 0
            report[f"{name}_n"] = count
            report[f"{name}_ms"] = 1000 * seconds
            report[f"{name}_per_token_ms"] = 1000 * seconds / n_timed if is_measured else 0.0
            report[f"{name}_per_second"] = n_timed / seconds if is_measured else 0.0
        return report | ({"draft_n": self.n_drafted, "draft_n_accepted": self.n_accepted} if self.n_drafted else {})

    def __str__(self) -> str:
        return format_timings(self.report())


StopReason = Literal["eos", "word", "limit", "context"]


@dataclass(frozen=True)
class Done:
    reason: StopReason
    stop_word: str | None
    slot: int
    seed: int  # the one that was used
    timings: Timings


@dataclass(frozen=True)
class Failed:
    error: GgtoolError


Event = Progress | Scores | Token | Done | Failed
