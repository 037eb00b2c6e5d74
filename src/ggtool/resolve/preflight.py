"""Find out from the headers whether a model will start, before it is downloaded, and what would instead."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

from ggtool.backends.gpu.device import DeviceError
from ggtool.backends.select import GPU_APIS, Target, open_target
from ggtool.engine.loading import FailedCheckError, after_failed_check, check_device
from ggtool.engine.plan import DoesNotFitError, Plan, plan_memory
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf
from ggtool.recipe.files import load_recipe
from ggtool.recipe.schema import Settings
from ggtool.resolve.recipe_ladder import CPU_RECIPE, GPU_RECIPES, Ladder
from ggtool.resolve.vision import engine_settings
from ggtool.weights.architecture import head_names


def planning_target(settings: Settings) -> Target:
    """With `vram` or `vram_free` the plan is for such a card, whether or not this machine has one."""
    if (settings.vram is None and settings.vram_free is None) or settings.backend not in ("auto", *GPU_APIS):
        return open_target(settings.backend)
    if settings.backend != "auto":
        return Target(settings.backend)
    with closing(open_target("auto")) as found:
        return Target(found.name if found.is_gpu else "cuda")


def _nearest_recipe(settings: Settings, failed: Plan) -> str | None:
    """For the same model and the same memory, with a recipe's sizes in place of those that failed."""
    recipes = {name: load_recipe(name).settings for name in (*GPU_RECIPES, CPU_RECIPE)}
    sizes = {key for keys in recipes.values() for key in keys} - {"model", "head", "spec_type"}

    def settings_of(recipe: str) -> Settings:
        own = {key: recipes[recipe].get(key, getattr(Settings, key)) for key in sizes}
        return replace(settings, **own, vram_free=failed.budget.device_bytes)

    ladder = Ladder(settings_of)
    for backend in (failed.backend, "cpu") if failed.backend in GPU_APIS else ("cpu",):
        with closing(open_target(backend) if failed.budget.is_unified else Target(backend)) as target:
            if (rung := ladder.best(target)).plan.fits:
                return rung.recipe
    return None


@contextmanager
def naming_the_nearest_recipe(file: Gguf, settings: Settings) -> Iterator[None]:
    """In a refusal for lack of memory, unless the recipes would add a head to this model."""
    try:
        yield
    except DoesNotFitError as error:
        with suppress(GgtoolError):  # what goes wrong with another recipe must not hide this
            if (settings.head or head_names(file)) and (recipe := _nearest_recipe(settings, error.plan)):
                error.args = (f"try `--recipe {recipe}`, the nearest recipe that fits: {error}",)
        raise


def _target_for_later(settings: Settings) -> Target | None:
    """A machine with no GPU may be preparing for one that has. Without that card's size, nothing is known of it."""
    with suppress(DeviceError):
        if (target := open_target(settings.backend)).is_gpu:
            return target
    with suppress(DeviceError):
        return planning_target(settings)
    return None


def preflight(
    file: Gguf, draft_file: Gguf | None, encoder: Gguf | None, settings: Settings, is_for_later: bool = False
) -> str | None:
    """Refuses what loading would refuse. Returns the back end that `auto` came to, if a GPU failed its check."""
    first = target = _target_for_later(settings) if is_for_later else open_target(settings.backend)
    while target:
        try:
            with naming_the_nearest_recipe(file, settings), closing(target):
                plan = plan_memory(file, engine_settings(settings, encoder), target, draft_file)
                check_device(file, plan.layout, target)
            return None if target is first else target.name
        except FailedCheckError as error:
            target = after_failed_check(target, error)
    return None
