"""`--recipe auto`: the back end, and the best recipe for the memory that is free on it."""

import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace
from logging.handlers import QueueHandler
from queue import SimpleQueue
from typing import Any

from ggtool.backends.select import Target, open_target
from ggtool.engine.loading import FailedCheckError, after_failed_check, check_device
from ggtool.formats.gguf_read import Gguf
from ggtool.progress import format_gib
from ggtool.recipe.files import AUTO, load_recipe, with_flags
from ggtool.recipe.llama_flags import with_implications
from ggtool.recipe.schema import Settings
from ggtool.resolve.model_forms import model_header
from ggtool.resolve.preflight import planning_target
from ggtool.resolve.recipe_ladder import CPU_RECIPE, ENOUGH, GPU_RECIPES, Ladder, Rung
from ggtool.resolve.recognition import recognise, recognise_remote
from ggtool.weights.architecture import check_model, head_names

log = logging.getLogger(__name__)


def _model_keys(flags: dict[str, Any], model: str) -> tuple[dict[str, Any], Gguf]:
    """And its header. The head is the smallest recipe's under every one, so that another choice makes no new graft."""
    smallest = load_recipe(GPU_RECIPES[-1]).settings
    keys = {key: smallest[key] for key in ("head", "head_type", "keep_head_type")} | {"model": model}
    if recognise_remote(model) == "bonsai-2":  # it has no head, and its graft may be all that is left of it
        return keys, model_header(with_flags(keys, flags))
    file = model_header(replace(with_flags(keys, flags), head=None))
    takes_the_head = not head_names(file) and recognise(model, file)
    return keys if takes_the_head else keys | {"head": None}, file


def _ladder(flags: dict[str, Any], model: str) -> Ladder:
    """The recipes for that model, which may be any, and for all of the card."""
    model_keys, file = _model_keys(flags, model)
    own, window = model_keys | {"vram": None, "fallback_card": "none"}, check_model(file).n_ctx_train

    def settings_of(recipe: str) -> Settings:
        keys = load_recipe(recipe).settings
        return with_implications(with_flags(keys | own | {"ctx_size": min(keys["ctx_size"], window)}, flags))

    return Ladder(settings_of)


def _explain(rung: Rung, target: Target) -> None:
    plan, place = rung.plan, target.device.info.name if target.device else "the card" if target.is_gpu else "the host"
    reasons = [*(target.passed_over or ()), f"{place} has {format_gib(plan.budget.device_bytes)} free"]
    if plan.fits:
        reasons.append(f"it keeps {plan.kv_vram_cells:,} of its {plan.n_ctx:,} positions there")
    if rung.recipe in GPU_RECIPES[1:]:
        larger = GPU_RECIPES[GPU_RECIPES.index(rung.recipe) - 1]
        if plan.budget.is_unified:
            reasons.append(f"{larger} would take over half, and other programs share it")
        else:
            reasons.append(f"{larger} has no room for {ENOUGH:.0%} of its own")
    log.info("--recipe auto chose %s on %s: %s", rung.recipe, target.name, "; ".join(reasons))


def choose_recipe(flags: dict[str, Any], only_plans: bool = False) -> Settings:
    """Flags win, and the choice allows for them. With `only_plans` the card may be imagined, and runs no check."""
    asked = with_implications(with_flags(load_recipe(AUTO).settings, flags))
    ladder = _ladder(flags, str(asked.model))
    target = planning_target(asked) if only_plans else open_target(asked.backend)
    while True:
        try:
            with closing(target):
                if (rung := ladder.best(target)).plan.fits and not only_plans:
                    check_device(rung.file, rung.plan.layout, target)
            break
        except FailedCheckError as error:
            target = after_failed_check(target, error)
    if not rung.plan.fits and target.is_gpu and asked.backend == "auto":
        why = f"not {target.name}: with {rung.recipe} {next(rung.plan.shortfalls())}"
        target = Target("cpu", None, (*(target.passed_over or ()), why))
        rung = ladder.rung(CPU_RECIPE, target)
    _explain(rung, target)
    return replace(rung.settings, backend=target.name_to_reopen)  # type: ignore[arg-type]


def _choose_with_log(flags: dict[str, Any]) -> tuple[Settings, list[logging.LogRecord]]:
    records, root = SimpleQueue[logging.LogRecord](), logging.getLogger("ggtool")
    root.addHandler(QueueHandler(records))
    root.setLevel(logging.INFO)
    return choose_recipe(flags), [records.get() for _ in range(records.qsize())]


def choose_recipe_apart(flags: dict[str, Any]) -> Settings:
    """In another process, for a server that sleeps: a driver's libraries never leave the one that loads them."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        settings, records = pool.submit(_choose_with_log, flags).result()
    for record in records:
        log.log(record.levelno, "%s", record.getMessage())
    return settings
