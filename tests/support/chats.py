"""Tools and calls for the tests of chat, and a stand-in for a model that writes what it is told."""

from functools import cache

import numpy as np

from ggtool.models.chooser import allows

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}


def xml_call(name="weather", **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def user(text):
    return {"role": "user", "content": text}


def allowed(mask):
    """Of the tiny models' vocabulary."""
    bits = np.ones(512) if mask is None else np.unpackbits(mask.view(np.uint8), bitorder="little")
    return set(np.flatnonzero(bits).tolist())


@cache
def _tokens_by_piece(masks):
    return {masks.piece(token): token for token in range(len(masks.tokenizer))}


class RowByRow:
    """A base for constraints that give one `mask(draft)` at a time."""

    def masks(self, draft):
        found = [self.mask([])]
        for n_read, token in enumerate(draft, 1):
            if not allows(found[-1], token):
                break
            found.append(self.mask(draft[:n_read]))
        return found


class Script(RowByRow):
    """A constraint that steers a model of random weights through `text` and then ends its turn.

    It picks only tokens that the real constraint allows. Where none fits the text, that constraint rules alone.
    """

    def __init__(self, text, masks, constraint):
        self.rest = text.encode()
        self._masks, self._constraint = masks, constraint

    def next_token(self):
        mask = self._constraint.masks([])[0] if self._constraint else None
        tokens, starts = _tokens_by_piece(self._masks), (self.rest[:size] for size in range(16, 0, -1))
        fitting = [tokens[start] for start in starts if start in tokens] if self.rest else [self._masks.tokenizer.eos]
        return next((token for token in fitting if allows(mask, token)), None)

    def mask(self, draft):
        assert not draft
        token = self.next_token()
        return self._constraint.masks([])[0] if token is None else self._masks.only([token])

    def accept(self, token):
        self.rest = self.rest.removeprefix(self._masks.piece(token))
        return self._constraint.accept(token) if self._constraint else None
