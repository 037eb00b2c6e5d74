"""The drafters, by their names in `--spec-type`. Importing this is cheap."""

from typing import Literal, NamedTuple

from ggtool.engine.settings import MAX_DRAFT

Source = Literal["context", "head", "dflash", "model"]


class DrafterKind(NamedTuple):
    implementation: str  # a `Drafter` in `engine.drafting`, as MODULE:CLASS
    source: Source
    default_length: int = MAX_DRAFT
    measured_length: int = MAX_DRAFT  # the longest under `auto`

    @property
    def needs_file(self) -> bool:
        return self.source in ("dflash", "model")


# `auto` takes the first of each source.
DRAFTERS = {
    "ngram-mod": DrafterKind("copying:CopyingDrafter", "context"),
    "draft-mtp": DrafterKind("mtp:MtpDrafter", "head", 2, 8),
    "draft-mtp-adaptive": DrafterKind("mtp:AdaptiveMtpDrafter", "head", 12),
    "draft-dflash": DrafterKind("dflash:DflashDrafter", "dflash"),
    "draft-simple": DrafterKind("small_model:SmallModelDrafter", "model", 3, 8),
}


def drafter_for(source: Source) -> str:
    return next(name for name, kind in DRAFTERS.items() if kind.source == source)


def uses_head(names: list[str]) -> bool:
    return any(name in DRAFTERS and DRAFTERS[name].source == "head" for name in names)
