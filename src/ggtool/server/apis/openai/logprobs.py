"""The log-probabilities of `/v1/completions`, for a reply and for the prompt that it echoes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from ggtool.engine.request import Scores, Token
from ggtool.server.apis.wire import Json, Late, encode, encode_logprob_entry, encoded, top_of
from ggtool.text.stream import TextStream
from ggtool.text.tokenizer import Tokenizer

_RUN_PAIRS = 1024  # of ids and log-probabilities. A run of this many takes a few milliseconds to encode
_Describe = Callable[[Tokenizer, Token], bytes]


@dataclass(frozen=True)
class ScoredPrompt:
    """A prompt's scores so far. They stay arrays until they are sent, since there may be millions."""

    offsets: Late  # where each token starts in the prompt's text, with commas between
    n_unscored: int
    runs: list[NDArray[np.float64]]  # of rows as in `Scores`

    @staticmethod
    def begin(tokenizer: Tokenizer, prompt: Sequence[int]) -> "ScoredPrompt":
        """Start with the first token, which nothing predicts. Its log-probability is NaN here, and null in JSON."""
        text = TextStream()
        offsets = accumulate((len(text.push(tokenizer.piece(token))) for token in prompt[:-1]), initial=0)
        return ScoredPrompt(encoded(encode(list(offsets))[1:-1]), len(prompt) - 1, [np.array([[(prompt[0], np.nan)]])])

    @property
    def is_complete(self) -> bool:
        return self.n_unscored == 0

    def with_scores(self, scores: Scores) -> "ScoredPrompt":
        n_rows, n_together = len(scores.rows), max(1, _RUN_PAIRS // scores.rows.shape[1])
        runs = [scores.rows[start : start + n_together] for start in range(0, n_rows, n_together)]
        return replace(self, n_unscored=self.n_unscored - n_rows, runs=self.runs + runs)


def _text(tokenizer: Tokenizer, token: Token) -> bytes:
    return encode(tokenizer.text_of(token.id))


def _logprob(_: Tokenizer, token: Token) -> bytes:
    return encode(token.logprob)


def _top(tokenizer: Tokenizer, token: Token) -> bytes:
    top = {tokenizer.text_of(token_id): logprob for token_id, logprob in top_of(token)[::-1]}
    return encode(None if math.isnan(token.logprob) else top)


def _describe_run(tokenizer: Tokenizer, describe: _Describe, rows: NDArray[np.float64]) -> bytes:
    return b",".join(describe(tokenizer, Token(int(own[0]), "", own[1], top)) for own, *top in rows.tolist())


def logprob_lists(prompt: ScoredPrompt | None, reply: Sequence[Token], reply_offset: int) -> Json:
    """Return OpenAI's four lists and llama-server's `content`, each with an entry for every token."""

    def listed(describe: _Describe) -> list[Late]:
        runs = prompt.runs if prompt else []
        return [Late(_describe_run, describe, rows) for rows in runs] + [Late(describe, token) for token in reply]

    reply_offsets = list(accumulate((len(token.text) for token in reply), initial=reply_offset))[:-1]
    return {
        "content": listed(encode_logprob_entry),
        "tokens": listed(_text),
        "token_logprobs": listed(_logprob),
        "top_logprobs": listed(_top),
        "text_offset": [prompt.offsets, *reply_offsets] if prompt else reply_offsets,
    }
