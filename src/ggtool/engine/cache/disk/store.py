"""What saving and resuming share: the folder, its threads, and where in a slot each file belongs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ggtool.backends.extents import Extent
from ggtool.engine.cache.disk.names import Names
from ggtool.engine.cache.disk.transfers import Transfers
from ggtool.engine.cache.prompt_cache import PromptCache
from ggtool.engine.drafting.learned import LearnedDrafter
from ggtool.engine.slot import Slot
from ggtool.models.trunk import Trunk
from ggtool.store.prompts import PromptFolder

LEAST_GAIN = 64  # the fewest saved tokens that justify writing or reading a checkpoint


@dataclass(frozen=True)
class Store:
    folder: PromptFolder
    identity: str
    trunk: Trunk
    drafters: Sequence[LearnedDrafter]
    cache: PromptCache
    transfers: Transfers = field(default_factory=Transfers)

    def names(self, tokens: Sequence[int], owner: str) -> Names:
        has_pages = [bool(drafter.past(Slot(0), range(1))) for drafter in self.drafters]
        return Names(tokens, self.identity + owner, has_pages)

    def past(self, slot: Slot, drafter: int | None, positions: range) -> list[Extent]:
        if drafter is None:
            return self.trunk.memory.past(slot.index, positions)
        return self.drafters[drafter].past(slot, positions)
