"""From a model file and settings to an engine."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from ggtool.backends.gpu.backend import GpuBackend
from ggtool.backends.gpu.device import DeviceError
from ggtool.backends.gpu.tuning import Pass, tune
from ggtool.backends.select import Target, next_target, open_target
from ggtool.engine.assembly import Layout, Models, assemble
from ggtool.engine.engine import Engine
from ggtool.engine.plan import plan_memory
from ggtool.engine.settings import EngineSettings
from ggtool.formats.gguf_read import Gguf
from ggtool.models.batch import Span
from ggtool.models.chooser import Rule
from ggtool.models.mtp import MtpHead
from ggtool.models.trunk import Trunk
from ggtool.progress import format_gib
from ggtool.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

MIN_TUNED_BYTES = 1 << 30  # of weights. A smaller model is bound by launches, which no variant changes


class FailedCheckError(DeviceError):
    """A GPU cannot build or run the model's kernels, or they compute wrongly."""


def _check_kernels(backend: GpuBackend, target: Target) -> None:
    """Before the model takes its memory, so that the check's own is free again by then."""
    from ggtool.backends.check import Coverage, disagreement, kernel_errors

    coverage = Coverage.of(op for program in backend.programs for op in program.ops)
    try:
        backend.build_every_kernel()
        problem = disagreement(kernel_errors(target.backend(), coverage))
    except DeviceError as error:
        raise FailedCheckError(str(error)) from None
    if problem:
        raise FailedCheckError(
            f"{backend.description} computes wrongly: {problem}; update its driver, or use --backend cpu"
        )
    backend.device.release()


def check_device(file: Gguf, layout: Layout, target: Target) -> None:
    """The start-up check by itself. It needs only the file's header."""
    if target.device and isinstance(backend := target.backend(), GpuBackend):
        assemble(file, backend, layout)
        _check_kernels(backend, target)


def after_failed_check(target: Target, error: FailedCheckError) -> Target:
    """`auto` goes on to the next back end. For one that was named, `error` stands."""
    if target.passed_over is None:
        raise error
    log.warning("%s failed its start-up check, so the next back end is tried: %s", target.name, error)
    return next_target(target)


def _typical_passes(models: Models) -> Iterator[Pass]:
    """A draft's verification, the widths that have a choice of kernel, and a draft. Each starts slot 0 afresh."""
    backend, capacity = models.trunk.recorder.backend, models.trunk.recorder.capacity

    def run(model: Trunk | MtpHead, n_rows: int) -> bytes:
        model.run([Span(0, 0, [row % 2 for row in range(n_rows)], n_outputs=1)], [Rule()])
        return backend.read(models.trunk.chooser.logits, 1).tobytes()

    for n_rows in (4, 32, 64, 128):
        if n_rows <= min(capacity.max_rows, capacity.n_positions):
            yield partial(run, models.trunk, n_rows)
    if models.head:
        yield partial(run, models.head, 1)


def load_engine(
    file: Gguf, settings: EngineSettings, target: Target | None = None, draft_file: Gguf | None = None
) -> Engine:
    target = target or open_target(settings.backend)
    while True:
        try:
            return _load(file, settings, target, draft_file)
        except FailedCheckError as error:
            target = after_failed_check(target, error)


def _load(file: Gguf, settings: EngineSettings, target: Target, draft_file: Gguf | None) -> Engine:
    with ExitStack() as on_failure:
        on_failure.callback(target.close)
        plan = plan_memory(file, settings, target, draft_file)
        if target.reason:
            log.info("using the %s back end (%s)", target.name, target.reason)
        layout, backend = plan.layout, target.backend(settings.n_threads)
        if draft_file and not layout.draft_file:
            log.warning("%s is not used with --spec-type %s", draft_file.path.name, settings.spec_type)
        if plan.cache_bytes < (settings.cache_bytes or 0):
            log.info(
                "the prompt cache gets %s, not %s: the host has %s, and the model takes %s of it",
                *map(
                    format_gib, (plan.cache_bytes, settings.cache_bytes or 0, plan.budget.host_bytes, plan.host_bytes)
                ),
            )
        models = assemble(file, backend, layout)
        arch, tokenizer = models.trunk.recorder.arch, Tokenizer(file.metadata)
        if len(tokenizer) > arch.n_vocab:
            raise file.metadata.error(f"it has {len(tokenizer)} tokens, but embeddings for only {arch.n_vocab}")
        if (n_positions := layout.capacity.n_positions) > arch.n_ctx_train:
            log.warning(
                "a context of %d is longer than the %d that the model was trained for", n_positions, arch.n_ctx_train
            )
        if isinstance(backend, GpuBackend):
            _check_kernels(backend, target)
        backend.load()
        if isinstance(backend, GpuBackend) and backend.name == "cuda" and plan.items["weights"] >= MIN_TUNED_BYTES:
            tune(backend, list(_typical_passes(models)))
        backend.record_graphs()
        if layout.encoder and layout.encoder.is_apart:
            log.info("images are encoded on the CPU, so that the GPU's memory is left to the KV cache")
            host = Target("cpu").backend(settings.n_threads)
            models = replace(models, encoder=layout.encoder.build(host))
            host.load()
        engine = Engine(models, tokenizer, plan, settings)
        on_failure.pop_all()
    return engine
