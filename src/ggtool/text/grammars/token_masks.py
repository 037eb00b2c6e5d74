"""Sets of tokens as the bit masks that the engine chooses under."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
from llguidance import LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from ggtool.models.chooser import Mask
from ggtool.text.grammars.grammar import MAX_TOKEN_TERMS
from ggtool.text.tokenizer import Tokenizer


class _Vocabulary:
    """A tokenizer in the form that llguidance reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, pieces: list[bytes]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(tokenizer.end_ids)
        # 0xff marks a token that stands for no text.
        self.tokens = [piece or b"\xff<[%d]>" % token for token, piece in enumerate(pieces)]

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode(text.decode(), parse_special=False)


class TokenMasks:
    """Makes the masks of one model. Its tables take about a second to build, so they wait until they are needed."""

    def __init__(self, tokenizer: Tokenizer, n_vocab: int) -> None:
        self.tokenizer = tokenizer
        self.n_words = -(-n_vocab // 32)
        self.n_vocab = n_vocab
        self._holding: dict[int, list[tuple[int, bytes]]] = {}
        self._completing: dict[tuple[bytes, int], list[tuple[int, bool]]] = {}

    def piece(self, token: int) -> bytes:
        return b"" if token in self.tokenizer.end_ids else self.tokenizer.piece(token, show_control=False)

    @cached_property
    def _pieces(self) -> list[bytes]:
        return list(map(self.piece, range(self.n_vocab)))

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        wrapper = TokenizerWrapper(_Vocabulary(self.tokenizer, self._pieces + [b""] * MAX_TOKEN_TERMS))
        return LLTokenizer(wrapper, eos_token=sorted(self.tokenizer.end_ids))

    def only(self, tokens: Iterable[int]) -> Mask:
        mask = np.zeros(self.n_words, np.uint32)
        for token in tokens:
            mask[token // 32] |= np.uint32(1 << token % 32)
        return mask

    def of_flags(self, is_allowed: NDArray[np.bool_]) -> Mask:
        padded = np.pad(is_allowed, (0, 32 * self.n_words - self.n_vocab))
        return np.packbits(padded, bitorder="little").view(np.uint32)

    def all_but(self, tokens: Iterable[int]) -> Mask:
        return ~self.only([*tokens, *range(self.n_vocab, 32 * self.n_words)])

    def _pieces_with(self, byte: int) -> list[tuple[int, bytes]]:
        if byte not in self._holding:
            self._holding[byte] = [(token, piece) for token, piece in enumerate(self._pieces) if byte in piece]
        return self._holding[byte]

    def prepare(self, marker: bytes) -> None:
        """Build the tables for `completing` now, and not in the middle of a round."""
        for n_written in range(len(marker)):
            self.completing(marker[:n_written], marker, exactly_too=True)

    def completing(self, tail: bytes, marker: bytes, exactly_too: bool) -> list[int]:
        """Return the tokens that would complete `marker` after `tail` and go on, or with `exactly_too` end there."""
        found = []
        for n_written in (n for n in range(len(marker)) if tail.endswith(marker[:n])):
            if (marker, n_written) not in self._completing:
                rest = marker[n_written:]
                self._completing[marker, n_written] = [
                    (token, piece.index(rest) + len(rest) < len(piece))
                    for token, piece in self._pieces_with(marker[-1])
                    if rest in piece and (n_written == 0 or piece.startswith(rest))
                ]
            found += [token for token, goes_on in self._completing[marker, n_written] if goes_on or exactly_too]
        return found
