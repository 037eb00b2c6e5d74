"""The bundled recipes for the 27B in order of the memory that they want, and the best of them for a device."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from math import ceil

from ggtool.backends.select import Target
from ggtool.engine.build.assembly import lay_out
from ggtool.engine.build.plan import Plan, closest_plan
from ggtool.errors import GgtoolError
from ggtool.resolve.files import ModelFiles

# A longer window is better, and then a finer cache. `12gb-262k-q8` spills by design, so it is not among them.
GPU_RECIPES = ("24gb-262k", "16gb-262k", "12gb-262k", "12gb-262k-q3", "8gb-128k", "8gb")
CPU_RECIPE = "cpu"
# The share of a window that must fit in VRAM. The tail is read at a twentieth of the speed, so only a short one is
# worth a finer cache.
ENOUGH = 0.9


@dataclass(frozen=True)
class Rung:
    """A recipe with its plan on one device, which may not fit."""

    recipe: str
    files: ModelFiles
    plan: Plan


def _has_room(files: ModelFiles, target: Target) -> bool:
    """Whether enough of the window fits in VRAM. That takes one count, where finding the boundary takes several."""
    with suppress(GgtoolError):  # heads that this type of cache cannot hold
        if (engine := files.engine_settings).kv_vram_cells is None:
            capacity = lay_out(files.model, engine, is_gpu=True, draft_file=files.drafter).capacity
            engine = replace(engine, kv_vram_cells=capacity.n_slots * ceil(ENOUGH * capacity.n_positions))
        plan = closest_plan(files.model, engine, target, files.drafter)
        # A GPU takes all of its plan at start, and unified memory is what every other program runs in.
        return plan.fits and not (plan.budget.is_unified and 2 * plan.host_bytes > plan.budget.host_bytes)
    return False


def best_rung(files_under: Callable[[str], ModelFiles], target: Target) -> Rung:
    """Return the first recipe with room for enough of its window, or else the smallest."""
    *larger, smallest = GPU_RECIPES if target.is_gpu else (CPU_RECIPE,)
    recipe = next((recipe for recipe in larger if _has_room(files_under(recipe), target)), smallest)
    files = files_under(recipe)
    return Rung(recipe, files, closest_plan(files.model, files.engine_settings, target, files.drafter))
