"""What `chat`, `run` and `batch` ask of a model. Requests and replies are the server's JSON, wherever the model is."""

import re
from collections.abc import Collection, Generator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal, Protocol

Json = dict[str, Any]
Route = Literal["/v1/chat/completions", "/completion"]
CHAT: Route = "/v1/chat/completions"
CUTS = {"limit": "the reply was cut at the limit of -n", "context": "the reply was cut, since the context is full"}
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def without_controls(text: str) -> str:
    """Keep a model's text from driving the terminal."""
    return _CONTROLS.sub("", text)


@dataclass(frozen=True)
class Description:
    name: str
    n_slots: int
    n_fast_positions: int  # of a slot, in the KV cache's fast tier
    reads_images: bool


class Model(Protocol):
    """A RequestError is the fault of one request. Any other GgtoolError would meet the next request too."""

    description: Description

    def stream(self, route: Route, body: Json) -> Generator[Json, None, None]:
        """Yield a reply's chunks, the last with a `stop_type`. Closing it cancels the reply.

        It yields empty chunks while it waits, so that the caller can stop.
        """

    def count_tokens(self, messages: list[Json]) -> int:
        """Count a chat's prompt. It is refused for whatever a reply to it would be, but for its length."""

    def submit(self, body: Json) -> Future[Json]:
        """Start a chat completion, beside any others."""

    def wait(self, futures: Collection[Future[Json]]) -> None:
        """Let those advance for a while. It returns early if one of them is done."""
