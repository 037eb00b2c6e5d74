"""From a model file and settings to an engine."""

import logging
from contextlib import ExitStack

from ggtool.backends.gpu.backend import GpuBackend
from ggtool.backends.gpu.device import DeviceError
from ggtool.backends.select import Target, open_target
from ggtool.engine.assembly import assemble
from ggtool.engine.engine import Engine
from ggtool.engine.plan import plan_memory
from ggtool.engine.settings import EngineSettings
from ggtool.formats.gguf_read import Gguf
from ggtool.progress import format_gib
from ggtool.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def _check_kernels(backend: GpuBackend, target: Target) -> None:
    """Before the model takes its memory, so that the check's own is free again by then."""
    from ggtool.backends.check import Coverage, disagreement, kernel_errors

    backend.build_every_kernel()
    coverage = Coverage.of(op for program in backend.programs for op in program.ops)
    if problem := disagreement(kernel_errors(target.backend(), coverage)):
        raise DeviceError(f"{backend.description} computes wrongly: {problem}; update its driver, or use --backend cpu")
    backend.device.release()


def load_engine(
    file: Gguf, settings: EngineSettings, target: Target | None = None, draft_file: Gguf | None = None
) -> Engine:
    target = target or open_target(settings.backend)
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
        on_failure.pop_all()
    return Engine(models, tokenizer, plan, settings)
