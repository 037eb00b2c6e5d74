"""DFlash's walk along a block's candidates."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggtool.backends import ops, sampling
from ggtool.backends.reference.linear import Floats, live


def _scores(op: ops.Walk, row: int, previous: int, tokens: NDArray[np.integer]) -> Floats:
    logits: Floats = op.top.handle[row]["logit"].astype(np.float64)
    if (selector := op.selector) is None:
        return logits
    query = selector.predecessors.handle[previous].astype(np.float64) * selector.hidden.handle[row]
    return np.asarray(logits + np.einsum("ij,j->i", selector.successors.handle[tokens], query))


def _adjusted(scores: Floats, tokens: NDArray[np.integer], changes: NDArray[Any]) -> Floats:
    own = changes[np.isin(changes["token"], tokens)]
    own["token"] = [tokens.tolist().index(token) for token in own["token"]]
    return sampling.adjust(scores, own)


def _distribution(scores: Floats, tokens: NDArray[np.integer], settings: Any) -> tuple[NDArray[np.intp], Floats]:
    """Return the candidates that the cuts keep, and the log of their weights."""
    by_token, is_greedy = np.argsort(tokens), settings["temperature"] <= 0
    top_k = 1 if is_greedy else settings["top_k"]
    kept, gaps = sampling.cut(scores[by_token], top_k, settings["top_p"], settings["min_p"])
    return by_token[kept], gaps / (1 if is_greedy else settings["temperature"])


def _step(op: ops.Walk, row: int, previous: int, settings: Any, position: int) -> int:
    """Draw a row's token, and return it."""
    choice, proposed = op.choices.handle[op.first_choice.handle[0] + row], op.proposed.handle[row]
    tokens = op.top.handle[row]["token"]
    tokens = op.vocabulary.handle[tokens].astype(np.int32) if op.vocabulary else tokens
    scores, first = _scores(op, row, previous, tokens), settings["first_adjustment"]
    adjusted = _adjusted(scores, tokens, op.adjustments.handle[first : first + settings["n_adjustments"]])
    log_sum_exp = np.logaddexp.reduce(scores)
    if min(previous, choice["token"]) < 0 or not np.isfinite([log_sum_exp, adjusted.max()]).all():
        choice["token"] = -1
        return -1
    kept, log_weights = _distribution(adjusted, tokens, settings)
    token = sampling.draw(tokens[kept], log_weights, int(settings["seed"]), position)
    proposed["token"], proposed["probability"] = tokens, 0
    proposed["probability"][kept] = np.exp(log_weights) / np.exp(log_weights).sum()
    choice["token"], choice["logit"], choice["log_sum_exp"] = token, scores[tokens == token][0], log_sum_exp
    return token


def walk(op: ops.Walk) -> None:
    for index, span in enumerate(op.spans.handle[live(op.n_spans)]):
        first_row, token = span["first_row"] - index, int(op.tokens.handle[span["first_row"]])
        for offset in range(span["n_rows"] - 1):
            settings = op.settings.handle[first_row]
            token = _step(op, first_row + offset, token, settings, int(settings["position"]) + offset)
