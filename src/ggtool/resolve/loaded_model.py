"""A model that is ready to answer: its engine, chat template and default sampling."""

import logging
from dataclasses import dataclass
from functools import cached_property

from ggtool.backends.select import Target, on_sound_device
from ggtool.engine.cache.disk.identity import stamps_of
from ggtool.engine.engine import Engine
from ggtool.engine.loading import load_planned
from ggtool.formats.gguf_read import Gguf
from ggtool.resolve.devices import plan_on
from ggtool.resolve.resolved import Resolved
from ggtool.resolve.text_model import TextModel
from ggtool.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel(TextModel):
    file: Gguf
    engine: Engine

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.engine.tokenizer


def load_model(resolved: Resolved) -> LoadedModel:
    """Load the weights. If the device fails its check under `auto`, the model is planned again on the next."""
    files, settings = resolved.files, resolved.files.settings
    if files.drafter and not resolved.plan.layout.draft_file:
        log.warning("%s is not used with --spec-type %s", files.drafter.path.name, settings.spec_type)

    def load(target: Target) -> Engine:
        plan = resolved.plan if target is resolved.target else plan_on(target, files)
        return load_planned(files.model, files.engine_settings, target, plan)

    stamps = stamps_of(files.model, files.drafter)
    engine = on_sound_device(resolved.target, load)
    engine.cache_on_disk(settings.cache_disk, stamps)
    log.info(
        "%s on %s: %d x %d positions, %d of them in the fast tier; %s",
        *(files.model.path.name, engine.backend.description, engine.capacity.n_slots, engine.capacity.n_positions),
        *(engine.plan.kv_vram_cells, engine.drafting),
    )
    return LoadedModel(**vars(resolved.text.bare()), file=files.model, engine=engine)
