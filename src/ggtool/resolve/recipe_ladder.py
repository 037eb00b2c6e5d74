"""The bundled recipes for the 27B in order of the memory that they want, and the best of them for a device."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from math import ceil

from ggtool.backends.select import Target
from ggtool.engine.assembly import lay_out
from ggtool.engine.plan import Plan, closest_plan
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import Gguf
from ggtool.recipe.schema import Settings
from ggtool.resolve.model_forms import draft_header, model_header
from ggtool.resolve.vision import engine_settings, open_encoder

# A longer window is better, and then a finer cache. `12gb-262k-q8` spills by design, so it is not among them.
GPU_RECIPES = ("24gb-262k", "16gb-262k", "12gb-262k", "12gb-262k-q3", "8gb-128k", "8gb")
CPU_RECIPE = "cpu"
# Of a window, in VRAM. A step past the boundary reads the tail at a twentieth of the speed, so only a short one is
# worth a finer cache.
ENOUGH = 0.9


@dataclass(frozen=True)
class Rung:
    recipe: str
    settings: Settings
    file: Gguf  # only a header
    plan: Plan


class Ladder:
    def __init__(self, settings_of: Callable[[str], Settings]) -> None:
        """The settings of the recipes may differ in their head's type, but not in their model, drafter or encoder."""
        self._settings_of = settings_of
        self._headers: dict[object, Gguf] = {}
        self._draft = draft_header(settings_of(CPU_RECIPE))
        self._encoder = open_encoder(settings_of(CPU_RECIPE), header_only=True)

    def _header(self, settings: Settings) -> Gguf:
        if (key := settings.head and (settings.head_type, settings.keep_head_type)) not in self._headers:
            self._headers[key] = model_header(settings)
        return self._headers[key]

    def rung(self, recipe: str, target: Target) -> Rung:
        """Its plan may not fit."""
        file = self._header(settings := self._settings_of(recipe))
        return Rung(
            recipe, settings, file, closest_plan(file, engine_settings(settings, self._encoder), target, self._draft)
        )

    def _has_room(self, recipe: str, target: Target) -> bool:
        """One count, where finding the boundary takes several."""
        file = self._header(settings := self._settings_of(recipe))
        with suppress(GgtoolError):  # heads that this type of cache cannot hold
            if (engine := engine_settings(settings, self._encoder)).kv_vram_cells is None:
                capacity = lay_out(file, engine, is_gpu=True, draft_file=self._draft).capacity
                engine = replace(engine, kv_vram_cells=capacity.n_slots * ceil(ENOUGH * capacity.n_positions))
            plan = closest_plan(file, engine, target, self._draft)
            # A GPU takes all of its plan at start, and unified memory is what every other program runs in.
            return plan.fits and not (plan.budget.is_unified and 2 * plan.host_bytes > plan.budget.host_bytes)
        return False

    def best(self, target: Target) -> Rung:
        """The first recipe with room for enough of its window, or else the smallest, which may not fit."""
        if not target.is_gpu:
            return self.rung(CPU_RECIPE, target)
        *larger, smallest = GPU_RECIPES
        return self.rung(next((recipe for recipe in larger if self._has_room(recipe, target)), smallest), target)
