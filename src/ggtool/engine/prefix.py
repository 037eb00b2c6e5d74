"""Compares and hashes token prefixes. Sequences with the same prefix have the same state after it."""

import hashlib
from collections.abc import Sequence

import numpy as np

_STRIDE = 1024  # tokens


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    """Return the length of the common prefix. Both must be lists, which compare in blocks at the speed of C."""
    n, start = min(len(a), len(b)), 0
    while start + _STRIDE <= n and a[start : start + _STRIDE] == b[start : start + _STRIDE]:
        start += _STRIDE
    return next((i for i in range(start, n) if a[i] != b[i]), n)


class PrefixKeys:
    """A hash of each prefix. Two sequences have equal keys up to their `shared_length`, and nowhere after."""

    def __init__(self, tokens: Sequence[int], salt: bytes) -> None:
        self._tokens = np.array(tokens, "<i8")
        self._digests = [hashlib.sha256(salt)]  # after each whole stride
        for start in range(0, len(tokens) - _STRIDE + 1, _STRIDE):
            self._digests.append(digest := self._digests[-1].copy())
            digest.update(self._tokens[start : start + _STRIDE].data)

    def at(self, length: int) -> str:
        digest = self._digests[length // _STRIDE].copy()
        digest.update(self._tokens[length - length % _STRIDE : length].data)
        return digest.hexdigest()[:32]
