"""The tokens that a grammar allows next."""

import codecs
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from ggtool.errors import RequestError
from ggtool.models.chooser import Mask
from ggtool.text.grammars.grammar import LIMITS, UNENFORCED, Grammar, one_line
from ggtool.text.grammars.token_masks import TokenMasks

_MAX_READINGS = 16
_MAX_REWOUND = 64  # tokens. No draft is as long


class Matcher:
    """A mask depends only on the tokens that it is asked for. What was asked before just makes it quicker."""

    def __init__(self, masks: TokenMasks, grammar: Grammar) -> None:
        if not masks.tokenizer.end_ids:
            raise RequestError(grammar.field, "the model has no end token with which to finish a grammar")
        self._masks, self._field = masks, grammar.field
        self._start = LLMatcher(masks.vocabulary, grammar.source, log_level=0, limits=LIMITS)
        self._bits(self._start)  # some faults, such as a language with nothing in it, show only now
        self.restart()

    def restart(self) -> None:
        """Forget all that it has read and cached."""
        self._tokens: list[int] = []
        self._matcher = self._start.deep_copy()

    def _bits(self, matcher: LLMatcher) -> Mask:
        """With the spare tokens."""
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint32)
        if matcher.is_error():
            raise RequestError(self._field, UNENFORCED + one_line(matcher.get_error()))
        return bits

    def _n_shared(self, tokens: list[int]) -> int:
        n_shared = min(len(tokens), len(self._tokens))
        while self._tokens[:n_shared] != tokens[:n_shared]:  # they differ, if at all, in a draft at the end
            n_shared -= 1
        return n_shared

    def _advance(self, tokens: list[int]) -> Mask:
        if n_back := len(self._tokens) - (n_shared := self._n_shared(tokens)):
            self._matcher.rollback(n_back)
        self._matcher.consume_tokens(tokens[n_shared:])
        return self._bits(self._matcher)[: self._masks.n_words]

    def mask_after(self, tokens: Sequence[int]) -> Mask:
        tokens = list(tokens)
        try:
            mask = self._advance(tokens)
        except RequestError:  # the library never leaves an error
            self.restart()
            raise
        self._tokens = tokens
        return mask


class _TokenTermMatcher(Matcher):
    """For GBNF that names tokens. A token may be read as its text or as a term, so each reading has a matcher.

    As in llama.cpp, a token that any term lists is never read as text.
    """

    def __init__(self, masks: TokenMasks, grammar: Grammar) -> None:
        listed = np.zeros((len(grammar.token_terms), masks.n_vocab), bool)
        for row, term in zip(listed, grammar.token_terms, strict=True):
            for ids in term.ids:
                row[ids.start : ids.stop] = True
        self._is_text = np.asarray(~listed.any(axis=0))
        self._is_text[list(masks.tokenizer.end_ids)] = True  # the library says when the grammar may end
        listed[:, list(masks.tokenizer.end_ids)] |= np.array([[term.is_negated] for term in grammar.token_terms])
        self._members = listed ^ np.array([[term.is_negated] for term in grammar.token_terms])
        first_bytes = (masks.piece(token)[:1] for token in range(masks.n_vocab))
        self._continues_character = np.array([b"\x80" <= first <= b"\xbf" for first in first_bytes])
        super().__init__(masks, grammar)

    def restart(self) -> None:
        self._tokens = []
        self._readings = {0: [self._start.deep_copy()]}  # by the number of tokens read

    def _flags(self, matcher: LLMatcher) -> tuple[NDArray[np.bool_], NDArray[np.intp]]:
        """The tokens that it takes as text, and the terms that it takes."""
        flags = np.unpackbits(self._bits(matcher).view(np.uint8), bitorder="little").view(bool)
        return flags[: self._masks.n_vocab] & self._is_text, np.flatnonzero(flags[self._masks.n_vocab :])

    def _after(self, readings: list[LLMatcher], token: int) -> list[LLMatcher]:
        following = []
        for matcher in readings:
            as_text, terms = self._flags(matcher)
            spares = [self._masks.n_vocab + int(term) for term in terms if self._members[term, token]]
            for choice in [token] * bool(as_text[token]) + spares:
                following.append(matcher.deep_copy())
                following[-1].consume_token(choice)
        return following[:_MAX_READINGS]

    def _advance(self, tokens: list[int]) -> Mask:
        if (n_shared := self._n_shared(tokens)) not in self._readings:
            self.restart()
            n_shared = 0
        for n_read in range(n_shared, len(tokens)):
            self._readings[n_read + 1] = self._after(self._readings[n_read], tokens[n_read])
            self._readings.pop(n_read - _MAX_REWOUND, None)
        is_allowed = np.zeros(self._masks.n_vocab, bool)
        for as_text, terms in map(self._flags, self._readings[len(tokens)]):
            is_allowed |= as_text | self._members[terms].any(axis=0)
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        decoder.decode(b"".join(map(self._masks.piece, tokens[-3:])))
        is_inside_character = bool(decoder.getstate()[0])
        return self._masks.of_flags(is_allowed & self._continues_character if is_inside_character else is_allowed)


@lru_cache(maxsize=4)  # a request is checked before it runs, and an agent sends the same tools each time
def matcher_for(masks: TokenMasks, grammar: Grammar) -> Matcher:
    return (_TokenTermMatcher if grammar.token_terms else Matcher)(masks, grammar)
