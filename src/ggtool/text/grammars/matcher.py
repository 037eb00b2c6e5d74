"""Computes the masks of the tokens that a grammar allows next."""

import codecs
import copy
from collections.abc import Sequence
from functools import lru_cache
from typing import Self

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from ggtool.errors import RequestError
from ggtool.models.chooser import Mask, allows
from ggtool.text.grammars.grammar import LIMITS, UNENFORCED, Grammar, one_line
from ggtool.text.grammars.token_masks import TokenMasks

_MAX_READINGS = 16


class Matcher:
    """A compiled grammar, and its place in one reply. A draft never changes that place."""

    def __init__(self, masks: TokenMasks, grammar: Grammar) -> None:
        if not masks.tokenizer.end_ids:
            raise RequestError(grammar.field, "the model has no end token with which to finish a grammar")
        self._masks, self._field = masks, grammar.field
        self._start = LLMatcher(masks.vocabulary, grammar.source, log_level=0, limits=LIMITS)
        self._bits(self._start)  # some faults, such as a language with nothing in it, show only now
        self._tokens: list[int] = []  # the accepted ones, and for a moment a draft

    def for_reply(self) -> Self:
        """Return a matcher at the start of the same grammar."""
        fresh = copy.copy(self)
        fresh._restart([])
        return fresh

    def _restart(self, tokens: list[int]) -> None:
        self._matcher, self._tokens = self._start.deep_copy(), []
        self._read(tokens)

    def _bits(self, matcher: LLMatcher) -> Mask:
        """Return the matcher's mask, with the spare tokens that stand for terms."""
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint32)
        if matcher.is_error():
            raise RequestError(self._field, UNENFORCED + one_line(matcher.get_error()))
        return bits

    def _read(self, tokens: Sequence[int]) -> None:
        self._matcher.consume_tokens(list(tokens))
        self._tokens += tokens

    def _rewind(self, n_kept: int) -> None:
        if n_back := len(self._tokens) - n_kept:
            self._matcher.rollback(n_back)
        del self._tokens[n_kept:]

    def _mask(self) -> Mask:
        return self._bits(self._matcher)[: self._masks.n_words]

    def advance(self, tokens: Sequence[int], draft: Sequence[int]) -> list[Mask]:
        """Accept more tokens. Return the next mask, and one after each draft token for as long as they are allowed.

        An error inside the draft only shortens the list, since the reply may never get there.
        """
        self._read(tokens)
        found, n_accepted = [self._mask()], len(self._tokens)
        try:
            for token in draft:
                if not allows(found[-1], token):
                    break
                self._read([token])
                found.append(self._mask())
        except RequestError:  # the library never leaves an error
            self._restart(self._tokens[:n_accepted])
        self._rewind(n_accepted)
        return found


class _TokenTermMatcher(Matcher):
    """Matches GBNF that names tokens. A token may be read as its text or as a term, so each reading has a matcher.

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

    def _restart(self, tokens: list[int]) -> None:
        self._tokens = []
        self._readings = [[self._start.deep_copy()]]  # after the last accepted token, and after each of a draft
        self._read(tokens)
        self._rewind(len(tokens))

    def _flags(self, matcher: LLMatcher) -> tuple[NDArray[np.bool_], NDArray[np.intp]]:
        """Return the tokens that it takes as text, and the terms that it takes."""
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

    def _read(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._readings.append(self._after(self._readings[-1], token))
            self._tokens.append(token)

    def _rewind(self, n_kept: int) -> None:
        self._readings = [self._readings[n_kept - len(self._tokens) - 1]]
        del self._tokens[n_kept:]

    def _mask(self) -> Mask:
        is_allowed = np.zeros(self._masks.n_vocab, bool)
        for as_text, terms in map(self._flags, self._readings[-1]):
            is_allowed |= as_text | self._members[terms].any(axis=0)
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        decoder.decode(b"".join(map(self._masks.piece, self._tokens[-3:])))
        is_inside_character = bool(decoder.getstate()[0])
        return self._masks.of_flags(is_allowed & self._continues_character if is_inside_character else is_allowed)


@lru_cache(maxsize=4)  # a request is checked before it runs, and an agent sends the same tools each time
def matcher_for(masks: TokenMasks, grammar: Grammar) -> Matcher:
    """Compile a grammar. The result is shared, so a reply takes its own with `for_reply`."""
    return (_TokenTermMatcher if grammar.token_terms else Matcher)(masks, grammar)
