"""Lets our engine and PyTorch take turns with the device. Each gives its memory back when its stage ends."""

import gc
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import TypeVar

import torch

from ggtool import system
from ggtool.backends.select import open_target
from ggtool.engine.build.plan import closest_plan
from ggtool.engine.engine import Engine
from ggtool.engine.loading import load_engine
from ggtool.engine.settings import EngineSettings
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf

T = TypeVar("T")


def for_one_sequence(served: EngineSettings, n_positions: int) -> EngineSettings:
    """Return the served settings, cut down to one slot with no prompt cache and no drafts."""
    return replace(
        served, n_ctx=n_positions, n_slots=1, kv_unified=True, kv_vram_cells=None, cache_bytes=0, spec_type="none"
    )


def with_most_slots(trunk: Gguf, settings: EngineSettings) -> EngineSettings:
    """Return the settings with as many slots as fit in the fast tier. More than 16 gain nothing on a CPU."""
    with closing(open_target(settings.backend, settings.device)) as target:
        for n_slots in (64, 48, 32, 24, 16, 12, 8, 4, 2) if target.is_gpu else (16, 8, 4, 2):
            plan = closest_plan(trunk, wide := replace(settings, n_slots=n_slots), target)
            if plan.fits and plan.kv_vram_cells == plan.n_ctx:
                return wide
    return settings


def using_engine(model: Gguf, settings: EngineSettings, work: Callable[[Engine], T]) -> T:
    with closing(open_target(settings.backend, settings.device)) as target:
        try:
            return work(load_engine(model, settings, target))
        finally:
            gc.collect()


@contextmanager
def torch_runtime() -> Iterator[None]:
    torch.set_num_threads(system.performance_cores())
    torch.set_float32_matmul_precision("high" if torch.cuda.is_available() else "highest")  # TF32
    torch.set_flush_denormal(True)  # they slow a CPU tenfold
    try:
        yield
    except torch.OutOfMemoryError:
        raise GgtoolError("the GPU ran out of memory; run again, with a lower --vram, to resume") from None
    finally:
        torch.set_flush_denormal(False)  # the engine's bits would change
        gc.collect()
        torch.cuda.empty_cache()
