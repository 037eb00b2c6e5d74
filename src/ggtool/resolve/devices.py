"""Planning a model on a device from its headers alone, and naming the recipe that would fit where it does not."""

import logging
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache

from ggtool.backends.gpu.device import DeviceError
from ggtool.backends.select import GPU_APIS, Target, on_sound_device, open_target
from ggtool.engine.build.plan import DoesNotFitError, Plan, plan_memory
from ggtool.engine.loading import check_device
from ggtool.errors import GgtoolError
from ggtool.progress import log_once
from ggtool.recipe.files import load_recipe
from ggtool.recipe.schema import Settings
from ggtool.resolve.files import ModelFiles, find_files
from ggtool.resolve.recipe_ladder import CPU_RECIPE, GPU_RECIPES, best_rung
from ggtool.store import holders
from ggtool.weights.architecture import head_names
from ggtool.weights.weight_types import DenseType

log = logging.getLogger(__name__)


def planning_target(settings: Settings) -> Target:
    """Return the device to plan for. With `vram` or `vram_free` it is such a card, even if this machine has none."""
    if (settings.vram is None and settings.vram_free is None) or settings.backend not in ("auto", *GPU_APIS):
        return open_target(settings.backend, settings.device)
    if settings.backend != "auto":
        return Target(settings.backend)
    with closing(open_target("auto")) as found:
        return Target(found.name if found.is_gpu else "cuda")


def warn_if_card_is_held(settings: Settings) -> None:
    """Say so before a GPU is opened. One that is full may fail to open, and `auto` would then take the CPU."""
    if settings.backend in ("auto", *GPU_APIS) and (notice := holders.notice(only_vram=True)):
        log_once(log.warning, "%s", notice)


def _nearest_recipe(settings: Settings, failed: Plan) -> str | None:
    """Return the best recipe whose sizes, in place of those that failed, fit the same model in the same memory."""
    recipes = {name: load_recipe(name).settings for name in (*GPU_RECIPES, CPU_RECIPE)}
    sizes = {key for keys in recipes.values() for key in keys} - {"model", "head", "spec_type"}

    @cache
    def with_head_in(head_type: DenseType | None) -> ModelFiles:
        return find_files(replace(settings, head_type=head_type), header_only=True)

    def files_under(recipe: str) -> ModelFiles:
        own = {key: recipes[recipe].get(key, getattr(Settings, key)) for key in sizes}
        return with_head_in(own["head_type"]).with_settings(**own, vram_free=failed.budget.device_bytes)

    for backend in (failed.backend, "cpu") if failed.backend in GPU_APIS else ("cpu",):
        target = open_target(backend, settings.device) if failed.budget.is_unified else Target(backend)
        with closing(target):
            if (rung := best_rung(files_under, target)).plan.fits:
                return rung.recipe
    return None


def plan_on(target: Target, files: ModelFiles) -> Plan:
    """Plan the memory. A refusal names any server that holds it, and the nearest recipe that fits.

    It names no recipe if the recipes would add a head.
    """
    try:
        return plan_memory(files.model, files.engine_settings, target, files.drafter)
    except DoesNotFitError as error:
        has_head = files.settings.head or head_names(files.model)
        with suppress(GgtoolError):  # what goes wrong with another recipe must not hide this
            if has_head and (recipe := _nearest_recipe(files.settings, error.plan)):
                error.args = (f"try `--recipe {recipe}`, the nearest recipe that fits: {error}",)
        is_host_short = error.plan.host_bytes > error.plan.budget.host_bytes
        if notice := holders.notice(only_vram=not is_host_short):
            error.args = (f"{notice}. As things are, {error}",)
        raise


def _target_for_later(settings: Settings) -> Target | None:
    """Return this machine's GPU, or else the card that the settings describe, since `pull` may be for another."""
    with suppress(DeviceError):
        if (target := open_target(settings.backend, settings.device)).is_gpu:
            return target
    with suppress(DeviceError):
        return planning_target(settings)
    return None


def preflight(files: ModelFiles, is_for_later: bool) -> str | None:
    """Refuse what loading would refuse. If a GPU failed its check, return the back end that `auto` came to."""
    first = (
        _target_for_later(files.settings)
        if is_for_later
        else open_target(files.settings.backend, files.settings.device)
    )

    def check(target: Target) -> str | None:
        check_device(files.model, plan_on(target, files).layout, target)
        target.close()  # a download may take hours
        return None if target is first else target.name

    return on_sound_device(first, check) if first else None
