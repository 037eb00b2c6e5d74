"""JSON on the wire, and the shapes that several APIs share."""

import secrets
from typing import Any

from pydantic_core import to_json
from starlette.responses import JSONResponse

from ggtool import __version__
from ggtool.engine.request import Done, Progress, Token
from ggtool.text.tokenizer import Tokenizer

Json = dict[str, Any]
BUILD = f"ggtool-{__version__}"


def encode(value: object) -> bytes:
    """ASCII, since some clients also break a stream's lines at U+2028 and the like."""
    return to_json(value, ensure_ascii=True, inf_nan_mode="null")


class JsonResponse(JSONResponse):
    def render(self, content: object) -> bytes:
        return encode(content)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)


def logprob_entry(token: Token, tokenizer: Tokenizer) -> Json:
    def entry(token_id: int, logprob: float) -> Json:
        piece = tokenizer.piece(token_id)
        return {"id": token_id, "token": piece.decode(errors="replace"), "bytes": list(piece), "logprob": logprob}

    return entry(token.id, token.logprob) | {"top_logprobs": [entry(*candidate) for candidate in token.top]}


def prompt_progress(progress: Progress) -> Json:
    counts = {"total": progress.total, "cache": progress.cached, "processed": progress.processed}
    return {"prompt_progress": counts | {"time_ms": round(1000 * progress.seconds)}}


def openai_usage(done: Done) -> Json:
    timings = done.timings
    n_prompt = timings.n_cached + timings.n_prompt
    return {
        "prompt_tokens": n_prompt,
        "completion_tokens": timings.n_predicted,
        "total_tokens": n_prompt + timings.n_predicted,
        "prompt_tokens_details": {"cached_tokens": timings.n_cached},
    }


def was_cut(done: Done) -> bool:
    return done.reason in ("limit", "context")
