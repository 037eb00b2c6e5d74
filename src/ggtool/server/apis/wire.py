"""JSON on the wire, and the shapes that several APIs share."""

import math
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from pydantic_core import to_json

from ggtool import __version__
from ggtool.engine.request import Progress, Token
from ggtool.text.tokenizer import Tokenizer

Json = dict[str, Any]
BUILD = f"ggtool-{__version__}"
KEEP_ALIVE = b": keep-alive\n\n"  # a comment among server-sent events
_GAP = secrets.token_hex(16)  # where a late part goes. No client ever sees it
_PIECE_BYTES = 1 << 18


def encode(value: object, fallback: Callable[[Any], Any] | None = None) -> bytes:
    """Encode JSON as ASCII, since some clients also break a stream's lines at U+2028 and the like."""
    return to_json(value, ensure_ascii=True, inf_nan_mode="null", fallback=fallback)


class Late:
    """A part of a reply that is encoded only as it is sent, so that no single step of sending one takes long."""

    __slots__ = ("arguments", "make")

    def __init__(self, make: Callable[..., bytes], *arguments: object) -> None:
        """`make` takes the tokenizer and the arguments."""
        self.make, self.arguments = make, arguments


def _as_it_is(_: Tokenizer, data: bytes) -> bytes:
    return data


def encoded(value: object) -> Late:
    """Encode a part of a reply now, where the request is prepared. Bytes are taken to be JSON already."""
    return Late(_as_it_is, value if isinstance(value, bytes) else encode(value))


def encode_in_pieces(value: object, tokenizer: Tokenizer) -> Iterator[bytes]:
    parts: list[Late] = []

    def leave_gap(part: Late) -> str:
        parts.append(part)
        return _GAP

    first, *rest = encode(value, leave_gap).split(f'"{_GAP}"'.encode())
    yield first
    for part, following in zip(parts, rest, strict=True):
        data = part.make(tokenizer, *part.arguments)
        yield from (data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES))
        yield following


def framed(data: Iterable[bytes], name: str | None) -> Iterator[bytes]:
    """Frame one server-sent event, whose data comes in pieces."""
    yield b"event: %s\ndata: " % name.encode() if name else b"data: "
    yield from data
    yield b"\n\n"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)


def openai_header(id_prefix: str, alias: str) -> Json:
    return {"id": new_id(id_prefix), "created": int(time.time()), "model": alias, "system_fingerprint": BUILD}


def top_of(token: Token) -> list[tuple[int, float]]:
    return [(int(token_id), logprob) for token_id, logprob in np.asarray(token.top).tolist()]


def encode_logprob_entry(tokenizer: Tokenizer, token: Token, key: str = "logprob") -> bytes:
    def entry(token_id: int, logprob: float) -> Json:
        piece, value = tokenizer.piece(token_id), math.exp(logprob) if key == "prob" else logprob
        return {"id": token_id, "token": piece.decode(errors="replace"), "bytes": list(piece), key: value}

    return encode(entry(token.id, token.logprob) | {f"top_{key}s": [entry(*each) for each in top_of(token)]})


def logprob_entry(token: Token, key: str = "logprob") -> Late:
    """Describe a token and its likeliest rivals, by log-probability or, with the key `prob`, by probability."""
    return Late(encode_logprob_entry, token, key)


def prompt_progress(progress: Progress) -> Json:
    counts = {"total": progress.total, "cache": progress.cached, "processed": progress.processed}
    return {"prompt_progress": counts | {"time_ms": round(1000 * progress.seconds)}}
