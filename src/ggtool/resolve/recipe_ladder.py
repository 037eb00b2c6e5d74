"""The bundled recipes for the 27B in order of the memory that they want, and the best of them for a device."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from math import ceil

from ggtool import system
from ggtool.backends.select import Target
from ggtool.engine.build.assembly import lay_out
from ggtool.engine.build.plan import Plan, closest_plan
from ggtool.errors import GgtoolError
from ggtool.resolve.files import ModelFiles

# Each recipe, with the share of its window that must stay in VRAM. A step past the boundary reads the tail at a
# twentieth of the speed, so only a short tail is worth a finer cache. Below q4_0 the window gives way, not the keys.
# `12gb-262k-q8` spills by design, and the q3_0 recipes are for those who name them.
_VRAM_SHARES = {"24gb-262k": 0.9, "16gb-262k": 0.9, "12gb-262k": 0.75, "8gb": 0.75}
GPU_RECIPES = tuple(_VRAM_SHARES)
CPU_RECIPE = "cpu"
_WSL_SHARE = 0.9
_LEAST_WINDOW = 32768
_WINDOW_STEP = 1024


@dataclass(frozen=True)
class Rung:
    """A recipe with its plan on one device, which may not fit."""

    recipe: str
    files: ModelFiles
    plan: Plan


def vram_share(recipe: str) -> float:
    """Return the share of a recipe's window that must stay in VRAM. WSL2 often pins only 1 GB for the rest."""
    return max(_VRAM_SHARES[recipe], _WSL_SHARE if system.is_wsl() else 0)


def _has_room(files: ModelFiles, target: Target, share: float) -> bool:
    """Whether that share of the window fits in VRAM. That takes one count, where finding the boundary takes several."""
    with suppress(GgtoolError):  # heads that this type of cache cannot hold
        if (engine := files.engine_settings).kv_vram_cells is None:
            capacity = lay_out(files.model, engine, is_gpu=True, draft_file=files.drafter).capacity
            engine = replace(engine, kv_vram_cells=capacity.n_slots * ceil(share * capacity.n_positions))
        plan = closest_plan(files.model, engine, target, files.drafter)
        if engine.images and engine.images.offloads and plan.image_encoder == "host":
            return False  # it made room by moving the encoder off the card
        # A GPU takes all of its plan at start, and unified memory is what every other program runs in.
        return plan.fits and not (plan.budget.is_unified and 2 * plan.host_bytes > plan.budget.host_bytes)
    return False


def _planned(recipe: str, files: ModelFiles, target: Target) -> Rung:
    return Rung(recipe, files, closest_plan(files.model, files.engine_settings, target, files.drafter))


def best_rung(files_under: Callable[[str], ModelFiles], target: Target) -> Rung:
    """Return the first recipe with room for enough of its window, or else the smallest."""
    *larger, smallest = GPU_RECIPES if target.is_gpu else (CPU_RECIPE,)
    recipe = next((each for each in larger if _has_room(files_under(each), target, vram_share(each))), smallest)
    return _planned(recipe, files_under(recipe), target)


def with_longest_window(rung: Rung, target: Target, longest: int) -> Rung:
    """Return a GPU's rung with the longest window of which enough stays in VRAM, or else with the least window."""
    share, windows = vram_share(rung.recipe), range(min(_LEAST_WINDOW, longest), longest + 1, _WINDOW_STEP)
    n_roomy = bisect_left(
        windows, True, key=lambda n: not _has_room(rung.files.with_settings(ctx_size=n), target, share)
    )
    # Memory comes in pages, so the plan's own search for the boundary may stop a little short of that share.
    for window in reversed(windows[: max(1, n_roomy)]):
        rung = _planned(rung.recipe, rung.files.with_settings(ctx_size=window), target)
        if rung.plan.kv_vram_cells >= share * rung.plan.n_ctx:
            break
    return rung
