"""Decides which tokens may come next in a reply: by the thought's budget first, and then by the answer's grammar."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from ggtool.models.chooser import Mask, allows
from ggtool.text.grammars.grammar import Grammar
from ggtool.text.grammars.token_masks import TokenMasks
from ggtool.text.reasoning import CLOSE, THOUGHT_END

log = logging.getLogger(__name__)

_CLOSE = CLOSE.encode()
_TAIL_BYTES = 16  # longer than any marker


@dataclass(frozen=True)
class ThoughtRule:
    opener: int | None = None  # the token with which the model may begin a thought; None if the prompt has begun one
    budget: int | None = None  # in tokens, after which `closing` is forced
    closing: Sequence[int] = ()
    may_end_turn: Callable[[str], bool] | None = None  # after this text of the thought. By default it may not


@dataclass(frozen=True)
class AnswerRule:
    """The grammar of an answer, which starts at `trigger` if there is one. A trigger with no grammar is banned."""

    grammar: Grammar | None = None
    trigger: bytes = b""
    is_anchored: bool = False  # the trigger counts only at the answer's start


class GrammarMatcher(Protocol):
    """Follows the answer's grammar for one reply, in this process or in another."""

    def masks(self, tokens: Sequence[int], draft: Sequence[int]) -> list[Mask]:
        """Return the mask after `tokens`, which only ever grow, and one after each draft token that is allowed."""

    def warm_up(self) -> None:
        """Get ready while the reply has yet to reach the grammar."""


class _Place(NamedTuple):
    phase: Literal["opening", "thought", "free", "grammar", "unwatched"]
    tail: bytes = b""  # the phase's last bytes, in which a marker may have begun
    n_thought: int = 0
    forced: tuple[int, ...] = ()  # these come before the phase starts
    owes_answer: bool = False  # a thought that was cut short must be followed by some text


class ReplyConstraint:
    """Gives the masks of one reply. A mask depends only on the tokens before it, so drafts cannot change the text."""

    def __init__(
        self,
        masks: TokenMasks,
        thought: ThoughtRule | None,
        answer: AnswerRule,
        matcher: GrammarMatcher | None = None,
    ) -> None:
        self._masks, self._thought, self._answer = masks, thought or ThoughtRule(), answer
        self._matcher, self._is_cold = matcher, True
        self._matched: list[int] = []  # the accepted tokens that the grammar has taken
        self._thought_bytes = bytearray()
        self._is_immediate = answer.grammar is not None and not answer.trigger
        self._gap = tuple(masks.tokenizer.encode("\n\n")) if self._is_immediate else ()
        self._answer_start = _Place("grammar" if self._is_immediate else "free" if answer.trigger else "unwatched")
        for marker in (_CLOSE, answer.trigger) if answer.grammar else (answer.trigger.rstrip(),):
            masks.prepare(marker)
        if thought is None:
            self._place = self._answer_start
        else:
            self._place = self._in_thought(b"", 0) if thought.opener is None else _Place("opening")

    def masks(self, draft: Sequence[int]) -> list[Mask | None]:
        """Return the next mask, and one after each token of `draft` for as long as they are allowed."""
        if self._matcher and self._is_cold:
            self._matcher.warm_up()
            self._is_cold = False
        place, found = self._place, list[Mask | None]()
        # Nothing follows the grammar, so one question to the matcher brings all the masks that are left.
        while place.forced or place.phase != "grammar":
            found.append(mask := self._mask_at(place))
            if len(found) > len(draft) or not allows(mask, token := draft[len(found) - 1]):
                return found
            if self._starts_grammar(place, token):
                return found + self._grammar_masks(draft[len(found) - 1 :])[1:]
            place = self._after(place, token)
        return found + self._grammar_masks(draft[len(found) :])

    def _grammar_masks(self, draft: Sequence[int]) -> list[Mask]:
        assert self._matcher is not None
        return self._matcher.masks(self._matched, draft)

    def _mask_at(self, place: _Place) -> Mask | None:
        """Return the mask at a place that is not in the grammar."""
        if place.forced:
            return self._masks.only(place.forced[:1])
        if self._is_immediate and place.phase == "opening":
            return self._grammar_masks([])[0] | self._masks.only([self._thought.opener or 0])
        masks, answer = self._masks, self._answer
        barred: list[int] = []
        if place.owes_answer or (place.phase == "thought" and self._is_immediate):
            barred += masks.tokenizer.end_ids
        # A grammar starts with a token, so no token may reach across the marker before it.
        if place.phase == "thought":
            barred += masks.completing(place.tail, _CLOSE, exactly_too=False) if answer.grammar else []
        elif place.phase != "unwatched" and answer.trigger:
            marker = answer.trigger if answer.grammar else answer.trigger.rstrip()
            barred += masks.completing(place.tail, marker, exactly_too=answer.grammar is None)
        return masks.all_but(barred) if barred else None

    def accept(self, token: int) -> int | None:
        """Move past a token. An end of turn inside a thought would leave no answer, so it closes the thought."""
        if self._place.phase == "thought":
            self._thought_bytes += self._masks.piece(token)
            may_end = self._thought.may_end_turn
            is_end = token in self._masks.tokenizer.end_ids
            if is_end and not (may_end and may_end(self._thought_bytes.decode(errors="replace"))):
                first, *rest = self._masks.tokenizer.encode(THOUGHT_END)
                self._place = self._answer_start._replace(forced=tuple(rest), owes_answer=True)
                return first
        is_in_grammar = self._place.phase == "grammar" and not self._place.forced
        if (is_in_grammar or self._starts_grammar(self._place, token)) and token not in self._masks.tokenizer.end_ids:
            self._matched.append(token)
        was_thinking, self._place = self._place.phase == "thought", self._after(self._place, token)
        if was_thinking and self._place.forced:
            log.info(
                "a thought was cut at %d tokens, by its budget or to leave room for the answer", self._thought.budget
            )
        return None

    def _starts_grammar(self, place: _Place, token: int) -> bool:
        """Whether the token passes up the chance of a thought, and is the first that the grammar takes."""
        return self._is_immediate and place.phase == "opening" and token != self._thought.opener

    def _in_thought(self, tail: bytes, n_thought: int) -> _Place:
        if self._thought.budget is not None and n_thought >= self._thought.budget:
            return self._answer_start._replace(forced=tuple(self._thought.closing), owes_answer=True)
        return _Place("thought", tail[-_TAIL_BYTES:], n_thought)

    def _after(self, place: _Place, token: int) -> _Place:
        if place.forced:
            return place._replace(forced=place.forced[1:])
        if token in self._masks.tokenizer.end_ids:
            return place
        piece = self._masks.piece(token)
        if place.phase == "opening":
            if token == self._thought.opener:
                return self._in_thought(b"", 1)
            if not piece.strip() and not self._is_immediate:
                return place
            place = self._answer_start
        text = place.tail + piece
        if place.phase == "thought":
            if _CLOSE not in text:
                return self._in_thought(text, place.n_thought + 1)
            return self._answer_start._replace(forced=self._gap)
        if place.phase == "grammar":
            return _Place("grammar")
        place, trigger = place._replace(owes_answer=place.owes_answer and not piece.strip()), self._answer.trigger
        if place.phase == "unwatched":
            return place
        if self._answer.is_anchored and not trigger.startswith(text := text.lstrip()):
            return place._replace(phase="unwatched")
        return _Place("grammar") if text.endswith(trigger) else place._replace(tail=text[-_TAIL_BYTES:])
