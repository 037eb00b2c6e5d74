"""Decides which drafters the files and settings call for, and whether a draft file belongs to its model."""

from dataclasses import dataclass

from ggtool.engine.build.drafter_kinds import DRAFTERS, drafter_for
from ggtool.engine.settings import EngineSettings
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf
from ggtool.weights.architecture import Architecture, check_model, head_names
from ggtool.weights.dflash import DflashShape, check_dflash, is_dflash


@dataclass(frozen=True)
class DraftFile:
    file: Gguf
    arch: Architecture
    dflash: DflashShape | None

    @property
    def name(self) -> str:
        return drafter_for("dflash" if self.dflash else "model")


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
        return [
            drafter_for("context"),
            *([drafter.name] if drafter else [drafter_for("head")] * bool(head_names(model))),
        ]
    names = settings.spec_type.split(",")
    for name in names:
        if (source := DRAFTERS[name].source) == "head" and not head_names(model):
            raise model.metadata.error(
                "it has no MTP head to draft with; add one with `ggtool graft`, or pass --spec-type none"
            )
        if DRAFTERS[name].needs_file and drafter is None:
            raise GgtoolError(f"--spec-type {name} needs a file to draft with: pass -md FILE")
        if DRAFTERS[name].needs_file and drafter and DRAFTERS[drafter.name].source != source:
            raise drafter.file.metadata.error(f"it drafts as --spec-type {drafter.name}, not as {name}")
    return names


def draft_lengths(model: Gguf, drafter: DraftFile | None, settings: EngineSettings) -> dict[str, int]:
    """Return the longest draft of each drafter, in the order that they are asked."""
    lengths = {}
    for name in _chain(model, drafter, settings):
        if (kind := DRAFTERS[name]).source == "context":
            lengths[name] = settings.max_copy
        elif settings.max_draft is not None:
            lengths[name] = settings.max_draft
        else:
            lengths[name] = kind.measured_length if settings.spec_type == "auto" else kind.default_length
        if kind.source == "dflash" and drafter and drafter.dflash:
            lengths[name] = min(lengths[name], drafter.dflash.block_size - 1)
    return {name: length for name, length in lengths.items() if length}
