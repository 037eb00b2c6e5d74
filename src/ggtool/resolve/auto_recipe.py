"""`--recipe auto`: the back end, and the best recipe for the memory that is free on it."""

import logging
from dataclasses import replace
from typing import Any

from ggtool import __version__
from ggtool.backends.select import Target, on_sound_device, open_target
from ggtool.engine.loading import check_device
from ggtool.progress import format_gib
from ggtool.recipe.files import AUTO, load_recipe, with_flags
from ggtool.recipe.schema import Settings
from ggtool.resolve.devices import planning_target, warn_if_card_is_held
from ggtool.resolve.files import ModelFiles, find_files
from ggtool.resolve.forms import model_form
from ggtool.resolve.recipe_ladder import GPU_RECIPES, Rung, best_rung, vram_share, with_longest_window
from ggtool.resolve.recognition import recognise, recognise_remote
from ggtool.weights.architecture import check_model, head_names

log = logging.getLogger(__name__)


def _model_keys(asked: Settings) -> dict[str, Any]:
    """Return the keys that replace every recipe's own, so that any model runs, and on all of the card."""
    smallest, model = load_recipe(GPU_RECIPES[-1]).settings, str(asked.model)
    # The head is the same under every recipe, so that another choice makes no new graft.
    keys = {key: smallest[key] for key in ("head", "head_type")} | {"model": model, "vram": None}
    if recognise_remote(model) != "bonsai-2":  # that has no head, and its graft may be all that is left of it
        file = model_form(replace(asked, head=None)).plan(header_only=True)[0]
        if head_names(file) or not recognise(model, file):
            keys["head"] = None
    return keys | {"fallback_card": "none"}


def _explain(rung: Rung, target: Target) -> None:
    plan, place = rung.plan, target.device.info.name if target.device else "the card" if target.is_gpu else "the host"
    reasons = [*(target.passed_over or ()), f"{place} has {format_gib(plan.budget.device_bytes)} free"]
    if plan.fits:
        reasons.append(f"it keeps {plan.kv_vram_cells:,} of its {plan.n_ctx:,} positions there")
        reasons.append(plan.describe_cache())
    if rung.recipe in GPU_RECIPES[1:]:
        larger = GPU_RECIPES[GPU_RECIPES.index(rung.recipe) - 1]
        if plan.budget.is_unified:
            reasons.append(f"{larger} would take over half, and other programs share it")
        else:
            reasons.append(f"{larger} has no room for {vram_share(larger):.0%} of its own")
    log.info("ggtool %s: --recipe auto chose %s on %s: %s", __version__, rung.recipe, target.name, "; ".join(reasons))


def choose_recipe(flags: dict[str, Any], only_plans: bool = False) -> Settings:
    """Return the best recipe's settings, under the flags. With `only_plans` the card may be imagined, unchecked."""
    asked = with_flags(load_recipe(AUTO).settings, flags)
    warn_if_card_is_held(asked)
    own = _model_keys(asked)
    files = find_files(with_flags(own, flags), header_only=True)
    window = check_model(files.model).n_ctx_train

    def files_under(recipe: str) -> ModelFiles:
        keys = load_recipe(recipe).settings
        return replace(files, settings=with_flags(keys | own | {"ctx_size": min(keys["ctx_size"], window)}, flags))

    def choose(target: Target) -> tuple[Rung, Target]:
        rung, engine = best_rung(files_under, target), files.engine_settings
        if rung.recipe == GPU_RECIPES[-1] and engine.n_ctx is None and engine.kv_vram_cells is None:
            rung = with_longest_window(rung, target, min(load_recipe(GPU_RECIPES[0]).settings["ctx_size"], window))
        if rung.plan.fits and not only_plans:
            check_device(files.model, rung.plan.layout, target)
        target.close()
        return rung, target

    rung, target = on_sound_device(
        planning_target(asked) if only_plans else open_target(asked.backend, asked.device), choose
    )
    if not rung.plan.fits and target.is_gpu and asked.backend == "auto":
        why = f"not {target.name}: with {rung.recipe} {next(rung.plan.shortfalls())}"
        rung, target = choose(Target("cpu", None, (*(target.passed_over or ()), why)))
    _explain(rung, target)
    return rung.files.with_settings(backend=target.name_to_reopen).settings
