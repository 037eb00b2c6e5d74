"""Plan a model's memory without loading it."""

from contextlib import closing
from typing import Any

from ggtool.engine.plan import plan_memory
from ggtool.recipe.schema import Settings
from ggtool.resolve.model_file import open_draft_file, open_model_file
from ggtool.resolve.preflight import naming_the_nearest_recipe, planning_target
from ggtool.resolve.vision import engine_settings, open_encoder


def describe_plan(settings: Settings) -> dict[str, Any]:
    file, encoder = open_model_file(settings, header_only=True), open_encoder(settings, header_only=True)
    with naming_the_nearest_recipe(file, settings), closing(planning_target(settings)) as target:
        plan = plan_memory(
            file, engine_settings(settings, encoder), target, open_draft_file(settings, header_only=True)
        )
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
