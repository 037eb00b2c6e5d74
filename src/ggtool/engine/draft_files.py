"""Which drafters the files and settings call for, and whether a draft file belongs to its model."""

from dataclasses import dataclass

from ggtool.engine.settings import MAX_DRAFT, EngineSettings
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf
from ggtool.weights.architecture import Architecture, check_model, head_names
from ggtool.weights.dflash import DflashShape, check_dflash, is_dflash

_DEFAULT_LENGTHS = {"draft-mtp": 2, "draft-mtp-adaptive": 12, "draft-simple": 3, "draft-dflash": MAX_DRAFT}
_MEASURED_LENGTH = 8  # under `auto`, for the drafters that take a pass for each token


@dataclass(frozen=True)
class DraftFile:
    file: Gguf
    arch: Architecture
    dflash: DflashShape | None

    @property
    def name(self) -> str:
        return "draft-dflash" if self.dflash else "draft-simple"


def check_draft_file(file: Gguf, model: Gguf, target: Architecture) -> DraftFile:
    own, wanted = (each.metadata.values.get("tokenizer.ggml.tokens") for each in (file, model))
    if own != wanted and (own or not is_dflash(file)):
        raise file.metadata.error(f"it cannot draft for {model.path.name}: their vocabularies differ")
    if not is_dflash(file):
        arch = check_model(file)
        if arch.n_vocab != target.n_vocab:
            raise file.metadata.error(f"it embeds {arch.n_vocab} tokens, and {model.path.name} {target.n_vocab}")
        return DraftFile(file, arch, None)
    shape = check_dflash(file, target.n_vocab)
    if shape.arch.width != target.width or max(shape.taps) > target.n_layers:
        raise file.metadata.error(
            f"it reads layers {', '.join(map(str, shape.taps))} of a model {shape.arch.width} wide; "
            f"{model.path.name} has {target.n_layers} layers and is {target.width} wide"
        )
    return DraftFile(file, shape.arch, shape)


def _chain(model: Gguf, drafter: DraftFile | None, settings: EngineSettings) -> list[str]:
    if settings.spec_type == "none" or (settings.spec_type == "auto" and settings.max_draft == 0):
        return []
    if settings.spec_type == "auto":
        return ["ngram-mod", *([drafter.name] if drafter else ["draft-mtp"] if head_names(model) else [])]
    names = settings.spec_type.split(",")
    for name in names:
        if name.startswith("draft-mtp") and not head_names(model):
            raise model.metadata.error(
                "it has no MTP head to draft with; add one with `ggtool graft`, or pass --spec-type none"
            )
        if name in ("draft-dflash", "draft-simple") and drafter is None:
            raise GgtoolError(f"--spec-type {name} needs a file to draft with: pass -md FILE")
        if name in ("draft-dflash", "draft-simple") and drafter and drafter.name != name:
            raise drafter.file.metadata.error(f"it drafts as --spec-type {drafter.name}, not as {name}")
    return names


def draft_lengths(model: Gguf, drafter: DraftFile | None, settings: EngineSettings) -> dict[str, int]:
    """The longest draft of each drafter, in the order that they are asked."""
    lengths = {}
    for name in _chain(model, drafter, settings):
        if name == "ngram-mod":
            lengths[name] = settings.max_copy
        elif settings.max_draft is not None:
            lengths[name] = settings.max_draft
        else:
            is_measured = settings.spec_type == "auto" and name != "draft-dflash"
            lengths[name] = _MEASURED_LENGTH if is_measured else _DEFAULT_LENGTHS[name]
    if drafter and drafter.dflash and drafter.name in lengths:
        lengths[drafter.name] = min(lengths[drafter.name], drafter.dflash.block_size - 1)
    return {name: length for name, length in lengths.items() if length}
