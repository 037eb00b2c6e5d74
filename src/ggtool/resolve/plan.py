"""Plan a model's memory without loading it."""

from contextlib import closing
from typing import Any

from ggtool.recipe.schema import Settings
from ggtool.resolve.devices import plan_on, planning_target
from ggtool.resolve.files import find_files


def describe_plan(settings: Settings) -> dict[str, Any]:
    files = find_files(settings, header_only=True)
    with closing(planning_target(settings)) as target:
        plan = plan_on(target, files)
    return {
        "backend": plan.backend,
        "n_ctx": plan.n_ctx,
        "kv_vram_cells": plan.kv_vram_cells,
        "device_bytes": plan.device_bytes,
        "device_budget_bytes": plan.budget.device_bytes,
        "host_bytes": plan.host_bytes,
        "disk_bytes": plan.disk_bytes,
        "prompt_cache_bytes": plan.cache_bytes,
        "items": plan.items,
    }
