"""Scores a given text under a model, to tell language from noise.

These functions run the trunk directly, and overwrite slot 0. So they come before an engine's first request.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ggtool.engine.engine import Engine
from ggtool.models.batch import Span
from ggtool.models.chooser import Rule
from ggtool.weights.codecs import Floats

PARAGRAPH = (
    "The train left the station a few minutes after nine in the morning. Most of the passengers were on their way to "
    "work, and some of them were reading the news on their phones. An old man who sat by the window asked the woman "
    "next to him what time it was. She looked at her watch and told him that it was almost half past nine. He thanked "
    "her, and said that he was going to visit his daughter, whom he had not seen for a long time."
)


def noise_loss(n_vocab: int) -> float:
    """Return the loss, in nats a token, above which a text has scored like noise.

    It is half the loss of guessing every token alike. For Bonsai's vocabulary that is a perplexity of 500.
    """
    return math.log(n_vocab) / 2


def read_tokens(engine: Engine, tokens: Sequence[int]) -> None:
    """Start a new sequence with these tokens, and compute no logits."""
    n_rows = engine.plan.layout.prefill_rows
    engine.backend.reserve_disk(0, len(tokens))
    for start in range(0, len(tokens), n_rows):
        engine.trunk.run([Span(0, start, tokens[start : start + n_rows])], [])


def next_token_logits(engine: Engine, tokens: Sequence[int], n_scored: int) -> Iterator[Floats]:
    """Yield the logits that predict the last `n_scored` tokens, a pass's rows at a time."""
    first, n_rows = len(tokens) - 1 - n_scored, engine.capacity.max_outputs
    read_tokens(engine, tokens[:first])
    engine.backend.reserve_disk(0, len(tokens))
    for start in range(first, len(tokens) - 1, n_rows):
        rows = tokens[start : min(start + n_rows, len(tokens) - 1)]
        engine.trunk.run([Span(0, start, rows, len(rows))], [Rule()] * len(rows))
        yield engine.backend.read(engine.trunk.chooser.logits, len(rows))


def log_softmax(logits: Floats) -> Floats:
    with np.errstate(invalid="ignore"):  # a broken model's logits may be infinite
        below: Floats = logits - logits.max(axis=1, keepdims=True)
    below -= np.log(np.exp(below).sum(axis=1, keepdims=True, dtype=np.float64)).astype(np.float32)
    return below


def mean_loss(logits: Iterable[Floats], scored: Sequence[int]) -> float:
    """Return the mean of the tokens' negative log-probabilities, in nats. It is infinite if a logit is not a number."""
    rows = (row for part in logits for row in log_softmax(part))
    loss = -float(np.mean([row[token] for row, token in zip(rows, scored, strict=True)]))
    return math.inf if math.isnan(loss) else loss
