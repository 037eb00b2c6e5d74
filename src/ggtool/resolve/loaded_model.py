"""A model that is ready to answer: its engine, chat template and default sampling."""

import logging
from dataclasses import dataclass
from functools import cached_property

from ggtool.backends.gpu.device import FailedCheckError
from ggtool.backends.select import Target, on_sound_device
from ggtool.engine import scoring
from ggtool.engine.cache.disk.identity import stamps_of
from ggtool.engine.engine import Engine
from ggtool.engine.loading import load_planned
from ggtool.formats.gguf_read import Gguf
from ggtool.resolve.devices import plan_on
from ggtool.resolve.recognition import recognise
from ggtool.resolve.resolved import Resolved
from ggtool.resolve.text_model import TextModel
from ggtool.store.measurements import Measurement
from ggtool.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_N_READ, _N_SCORED = 48, 32  # tokens of the paragraph
_MIN_WATCHED_BYTES = 1 << 30  # of weights. A smaller model's passes are bound by launches, and not by memory


@dataclass(frozen=True)
class LoadedModel(TextModel):
    file: Gguf
    engine: Engine

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.engine.tokenizer


def _require_language(engine: Engine, file: Gguf) -> None:
    """Refuse a model that scores a paragraph like noise. Once it has passed on a device, it is not scored again."""
    status, capacity, limit = file.path.stat(), engine.capacity, scoring.noise_loss(engine.arch.n_vocab)
    identity = (file.path.resolve(), status.st_size, status.st_mtime_ns, engine.backend.arithmetic)
    measurement = Measurement("language", (*identity, capacity.key_type.name, capacity.value_type.name))
    if measurement.recall() is not None or capacity.n_positions < _N_READ:
        return
    log.info("checking that the model reads language here, once")
    tokens = engine.tokenizer.encode(scoring.PARAGRAPH, add_bos=True)[:_N_READ]
    loss = scoring.mean_loss(scoring.next_token_logits(engine, tokens, _N_SCORED), tokens[-_N_SCORED:])
    if loss >= limit:
        raise FailedCheckError(
            f"{file.path.name} gives noise on {engine.backend.description}: its loss on a paragraph is {loss:.1f} "
            f"nats a token, and language is under {limit:.1f}; `ggtool doctor MODEL` looks for the cause"
        )
    measurement.keep(loss)


def load_model(resolved: Resolved, checks_language: bool = True) -> LoadedModel:
    """Load the weights. If the device fails a check under `auto`, the model is planned again on the next."""
    files, settings = resolved.files, resolved.files.settings
    if files.drafter and not resolved.plan.layout.draft_file:
        log.warning("%s is not used with --spec-type %s", files.drafter.path.name, settings.spec_type)

    def load(target: Target) -> Engine:
        plan = resolved.plan if target is resolved.target else plan_on(target, files)
        engine = load_planned(files.model, files.engine_settings, target, plan)
        if checks_language and recognise(settings.model or str(files.model.path), files.model):
            _require_language(engine, files.model)
        if target.is_gpu and plan.items["weights"] >= _MIN_WATCHED_BYTES:
            engine.watch_for_slowdown()
        return engine

    stamps = stamps_of(files.model, files.drafter)
    engine = on_sound_device(resolved.target, load)
    engine.cache_on_disk(settings.cache_disk, stamps)
    log.info(
        "%s on %s: %d x %d positions, %d of them in the fast tier; %s",
        *(files.model.path.name, engine.backend.description, engine.capacity.n_slots, engine.capacity.n_positions),
        *(engine.plan.kv_vram_cells, engine.chain),
    )
    return LoadedModel(**vars(resolved.text.bare()), file=files.model, engine=engine)
