"""Which tokens may come next in a reply: the thought's budget first, and then the answer's grammar."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ggtool.models.chooser import Mask
from ggtool.text.grammars.grammar import Grammar
from ggtool.text.grammars.token_masks import TokenMasks
from ggtool.text.reasoning import CLOSE, THOUGHT_END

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
    """With no trigger the grammar holds from the answer's start. A trigger with no grammar may not be written."""

    grammar: Grammar | None = None
    trigger: bytes = b""
    is_anchored: bool = False  # the trigger counts only at the answer's start


class _Place(NamedTuple):
    phase: Literal["opening", "thought", "free", "grammar", "unwatched"]
    tail: bytes = b""  # the phase's last bytes, in which a marker may have begun
    n_thought: int = 0
    forced: tuple[int, ...] = ()  # these come before the phase starts
    owes_answer: bool = False  # a thought that was cut short must be followed by some text
    n_matched: int = 0  # tokens that the grammar has taken


class ReplyConstraint:
    """A mask depends only on the tokens before it, so drafts cannot change the text."""

    def __init__(
        self,
        masks: TokenMasks,
        thought: ThoughtRule | None,
        answer: AnswerRule,
        mask_after: Callable[[Sequence[int]], Mask] | None = None,
    ) -> None:
        """`mask_after` gives the mask of the answer's grammar, once that has taken some tokens."""
        self._masks, self._thought, self._answer = masks, thought or ThoughtRule(), answer
        self._mask_after = mask_after
        self._matched: list[int] = []  # the tokens that the grammar has taken, those of the last draft included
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
        self._ahead: list[tuple[int, _Place]] = []  # the last draft's tokens and the place after each

    def mask(self, draft: Sequence[int]) -> Mask | None:
        place = self._follow(draft)
        if place.forced:
            return self._masks.only(place.forced[:1])
        if self._is_immediate and place.phase == "opening":
            return self._grammar_mask() | self._masks.only([self._thought.opener or 0])
        if place.phase == "grammar":
            return self._grammar_mask()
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
        """An end of turn inside a thought would leave the reply with no answer, so it closes the thought instead."""
        if self._place.phase == "thought":
            self._thought_bytes += self._masks.piece(token)
            may_end = self._thought.may_end_turn
            is_end = token in self._masks.tokenizer.end_ids
            if is_end and not (may_end and may_end(self._thought_bytes.decode(errors="replace"))):
                first, *rest = self._masks.tokenizer.encode(THOUGHT_END)
                self._place, self._ahead = self._answer_start._replace(forced=tuple(rest), owes_answer=True), []
                self._matched.clear()
                return first
        if not self._ahead or self._ahead[0][0] != token:
            self._follow([token])
        self._place = self._ahead.pop(0)[1]
        return None

    def _follow(self, draft: Sequence[int]) -> _Place:
        """Move to the end of `draft`, keeping what that shares with the last one."""
        ahead, n_shared = self._ahead, 0
        while n_shared < min(len(draft), len(ahead)) and ahead[n_shared][0] == draft[n_shared]:
            n_shared += 1
        place = ahead[n_shared - 1][1] if n_shared else self._place
        del self._matched[place.n_matched :]
        del ahead[n_shared:]
        for token in draft[n_shared:]:
            place = self._after(place, token)
            ahead.append((token, place))
        return place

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
            self._matched.append(token)
            return _Place("grammar", n_matched=place.n_matched + 1)
        place, trigger = place._replace(owes_answer=place.owes_answer and not piece.strip()), self._answer.trigger
        if place.phase == "unwatched":
            return place
        if self._answer.is_anchored and not trigger.startswith(text := text.lstrip()):
            return place._replace(phase="unwatched")
        return _Place("grammar") if text.endswith(trigger) else place._replace(tail=text[-_TAIL_BYTES:])

    def _grammar_mask(self) -> Mask:
        assert self._mask_after is not None
        return self._mask_after(self._matched)
