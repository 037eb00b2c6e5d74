"""The interface of a drafter."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

from ggtool.engine.slot import Slot
from ggtool.models.batch import Span
from ggtool.models.chooser import Proposal

LEAST_ODDS = 0.03  # a row less likely than this never pays for itself


@dataclass
class Draft:
    tokens: list[int] = field(default_factory=list)
    proposals: list[Proposal] = field(default_factory=list)  # for each token, if it was sampled by a noise of its own
    is_queued: bool = False  # the host does not wait for its tokens, which are stand-ins until the trunk starts


class Drafter(ABC):
    """Guesses the tokens after a slot's anchor: the last token of its job, which the trunk has yet to read.

    `DRAFTERS` lists them. Each is made from its name, its longest draft, the `Models` and the `EngineSettings`.
    """

    is_serial = False  # whether each token of a draft takes a pass of its own

    def __init__(self, name: str, max_length: int) -> None:
        self.name = name
        self.max_length = max_length

    @abstractmethod
    def begin(self, slot: Slot) -> None:
        """Prepare for the slot's new job, whose cached prefix the slot has already consumed."""

    @abstractmethod
    def offer(self, slot: Slot) -> list[float]:
        """Return, for each token that it could draft now, the chance that the draft is accepted that far."""

    @abstractmethod
    def draft(self, lengths: Mapping[Slot, int]) -> dict[Slot, Draft]:
        """Return a draft of at most the given length for each slot."""

    def can_queue(self, slot: Slot) -> bool:
        """Whether it can draft for that slot with no look at the tokens between its passes."""
        return False

    def queue(self, lengths: Mapping[Slot, int]) -> dict[Slot, Draft]:
        """Start drafts without waiting for them. Each has its whole length, with the chooser's stand-ins for tokens."""
        raise NotImplementedError

    def learn(self, slot: Slot, n_asked: int, n_accepted: int) -> None:
        """Record how many of a draft's verified tokens were accepted."""
        return

    def lag(self, slot: Slot) -> int:
        """Return how many tokens it has put off reading, and must read before it can draft."""
        return 0

    def catch_up(self, slot: Slot) -> None:
        return

    def before_pass(self, spans: Mapping[Slot, Span]) -> None:
        return

    def after_pass(self, spans: Mapping[Slot, Span]) -> None:
        """Take in a pass of the trunk. The slots have consumed its certain rows, and not yet its drafts."""
        return
