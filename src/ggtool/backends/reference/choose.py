"""The reference for token choice."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggtool.backends import ops
from ggtool.backends.reference.linear import Floats, live
from ggtool.backends.sampling import adjust, cut, draw, is_allowed, uniform


def _pick(logits: Floats, settings: Any, proposed: NDArray[Any]) -> int:
    if not np.isfinite(logits.max()):
        return -1
    if settings["temperature"] <= 0:
        return int(logits.argmax())
    tokens, gaps = cut(logits, settings["top_k"], settings["top_p"], settings["min_p"])
    log_weights, key = gaps / settings["temperature"], (int(settings["seed"]), int(settings["position"]))
    if len(proposed):
        p, q, drafted = np.zeros(len(logits)), np.zeros(len(logits)), int(proposed["token"][0])
        p[tokens], q[proposed["token"]] = np.exp(log_weights) / np.exp(log_weights).sum(), proposed["probability"]
        # No token has this id, so its noise is free for the test.
        if uniform(*key, np.array([len(logits)]))[0] * q[drafted] < p[drafted]:
            return drafted
        log_weights = np.log(np.maximum(0, p - q)[tokens])
    return draw(tokens, log_weights, *key)


def choose(op: ops.Choose) -> None:
    first_choice = op.first_choice.handle[0] if op.first_choice else 0
    for row in range(live(op.n_rows).stop):
        logits, settings = op.logits.handle[row], op.settings.handle[row]
        log_sum_exp = np.logaddexp.reduce(logits.astype(np.float64))
        first = settings["first_adjustment"]
        changes = op.adjustments.handle[first : first + settings["n_adjustments"]]
        adjusted = adjust(logits, changes)
        if settings["mask"]:
            adjusted[~is_allowed(op.masks.handle[settings["mask"] - 1], np.arange(len(logits)))] = -np.inf
        proposed = op.proposed.handle[row, : settings["n_proposed"]]
        token = _pick(adjusted, settings, proposed) if np.isfinite(log_sum_exp) else -1
        op.choices.handle[first_choice + row] = (token, logits[token], log_sum_exp)
        best = np.argsort(-logits, kind="stable")[: settings["n_top"]]
        op.top.handle[row, : len(best)] = list(zip(best, logits[best], strict=True))
