"""Loads a model file into an engine."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ggtool import __version__
from ggtool.backends.base import TIMED_WIDTHS, Pass
from ggtool.backends.select import Target, on_sound_device, open_target
from ggtool.engine.build.assembly import Layout, Models, assemble
from ggtool.engine.build.plan import Plan, plan_memory
from ggtool.engine.engine import Engine
from ggtool.engine.settings import EngineSettings
from ggtool.formats.gguf_read import Gguf
from ggtool.models.batch import Span
from ggtool.models.chooser import Rule
from ggtool.models.mtp import MtpHead
from ggtool.models.trunk import Trunk
from ggtool.progress import format_gib
from ggtool.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def check_device(file: Gguf, layout: Layout, target: Target) -> None:
    """Run the start-up check by itself. It needs only the file's header."""
    if target.device:
        assemble(file, backend := target.backend(), layout)
        backend.check_kernels()


def _typical_passes(models: Models) -> Iterator[Pass]:
    """Yield the trunk's and the head's passes at each width that has variants to time. Each restarts slot 0."""
    backend, capacity = models.trunk.recorder.backend, models.trunk.recorder.capacity

    def run(model: Trunk | MtpHead, n_rows: int) -> bytes:
        # The head's later rows read what its outputs leave, so only its last can have one if runs are to agree.
        n_outputs = min(n_rows, capacity.max_outputs) if model is models.trunk else 1
        model.run([Span(0, 0, [row % 2 for row in range(n_rows)], n_outputs)], [Rule()] * n_outputs)
        return backend.read(models.trunk.chooser.logits, n_outputs).tobytes()

    widths = [n_rows for n_rows in TIMED_WIDTHS if n_rows <= min(capacity.max_rows, capacity.n_positions)]
    yield from (partial(run, models.trunk, n_rows) for n_rows in widths)
    if models.head:
        yield from (partial(run, models.head, n_rows) for n_rows in widths)


def load_planned(file: Gguf, settings: EngineSettings, target: Target, plan: Plan) -> Engine:
    """Check the device, and load the model on it as planned."""
    layout, backend = plan.layout, target.backend(settings.n_threads)
    notes = (backend.description, backend.driver, *(target.passed_over or ()))
    log.info("ggtool %s on %s", __version__, "; ".join(filter(None, notes)))
    if plan.cache_bytes < (settings.cache_bytes or 0):
        sizes = map(format_gib, (plan.cache_bytes, settings.cache_bytes or 0, plan.budget.host_bytes, plan.host_bytes))
        log.info("the prompt cache gets %s, not %s: the host has %s, and the model takes %s of it", *sizes)
    models = assemble(file, backend, layout)
    arch, tokenizer = models.trunk.recorder.arch, Tokenizer(file.metadata)
    if len(tokenizer) > arch.n_vocab:
        raise file.metadata.error(f"it has {len(tokenizer)} tokens, but embeddings for only {arch.n_vocab}")
    if (n_positions := layout.capacity.n_positions) > arch.n_ctx_train:
        log.warning(
            "a context of %d is longer than the %d that the model was trained for", n_positions, arch.n_ctx_train
        )
    backend.check_kernels()
    backend.load()
    backend.warm_up(list(_typical_passes(models)))
    if layout.encoder and layout.encoder.is_apart:
        has_no_room = settings.images and settings.images.offloads
        log.info("images are encoded on the CPU%s", ", since the GPU has no room for that" if has_no_room else "")
        host = Target("cpu").backend(settings.n_threads)
        models = replace(models, encoder=layout.encoder.build(host))
        host.load()
    return Engine(models, tokenizer, plan, settings)


def load_engine(
    file: Gguf, settings: EngineSettings, target: Target | None = None, draft_file: Gguf | None = None
) -> Engine:
    """Plan and load a file as it is, for work that needs no recipe, template or defaults."""

    def load(target: Target) -> Engine:
        return load_planned(file, settings, target, plan_memory(file, settings, target, draft_file))

    return on_sound_device(target or open_target(settings.backend, settings.device), load)
