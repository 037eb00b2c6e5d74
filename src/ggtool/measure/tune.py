"""Find the fastest settings for this machine, and write them as a recipe."""

import json
import logging
import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import fields, replace
from typing import Any

import tomli_w

from ggtool import system
from ggtool.backends.select import open_target
from ggtool.engine.build.plan import plan_memory
from ggtool.engine.settings import EngineSettings
from ggtool.errors import GgtoolError
from ggtool.hub import sources
from ggtool.measure.bench import bench
from ggtool.measure.draft_bench import Result, Variant, compare_drafters, flags_of
from ggtool.recipe.files import VERSION
from ggtool.recipe.schema import Settings
from ggtool.recipe.setting import Size
from ggtool.resolve.files import ModelFiles

log = logging.getLogger(__name__)

_MARGIN = 1.03  # a setting must beat the default by more than noise does


def _fastest(candidates: Sequence[Variant], speed_of: Callable[[Variant], float]) -> Variant:
    """Return the fastest candidate, or the first, which is the default, unless another beats it clearly."""
    if len(candidates) == 1:
        return candidates[0]
    speeds = [speed_of(candidate) for candidate in candidates]
    for candidate, speed in zip(candidates, speeds, strict=True):
        log.info("%s: %.2f times the default's speed", flags_of(candidate), speed / speeds[0])
    return candidates[speeds.index(max(speeds)) if max(speeds) > _MARGIN * speeds[0] else 0]


def _runtime_candidates(files: ModelFiles) -> tuple[list[Variant], list[Variant]]:
    """Return the thread counts and prefill widths to try, unless they are set. No width shrinks the fast tier."""
    settings = files.settings
    with closing(open_target(settings.backend, settings.device)) as target:
        plan = plan_memory(files.model, settings.engine(), target, files.drafter)
        widths = [plan.layout.prefill_rows]
        for width in () if settings.ubatch_size else (widths[0] // 2, widths[0] * 2):
            with suppress(GgtoolError):
                other = plan_memory(files.model, replace(settings, ubatch_size=width).engine(), target, files.drafter)
                widths += [width] * (other.kv_vram_cells >= plan.kv_vram_cells)
    n_cores = system.physical_cores()
    shares = [system.performance_cores(), n_cores, max(1, n_cores * 3 // 4), max(1, n_cores // 2)]
    counts = [settings.threads] if settings.threads else shares
    threads: list[Variant] = [{"threads": n} for n in dict.fromkeys(counts)] if target.name == "cpu" else [{}]
    return threads, [{"ubatch_size": width} for width in widths]


def _fastest_drafting(results: Sequence[Result]) -> Variant:
    if differing := next((result for result in results if result.same_text is False), None):
        raise GgtoolError(f"the text differs with {flags_of(differing.settings)}; run `ggtool doctor`")
    variants = [result.settings for result in results if result.workload == results[0].workload]
    return _fastest(
        sorted(variants, key=lambda variant: variant["spec_type"] != "auto"),
        lambda variant: statistics.geometric_mean(each.speed_up for each in results if each.settings == variant),
    )


def tune(files: ModelFiles, prompts: Mapping[str, str], n_tokens: int, n_repeats: int) -> Variant:
    """Return the settings that won."""
    file, (threads, widths) = files.model, _runtime_candidates(files)
    n_prompt = max(width["ubatch_size"] for width in widths)

    def engine_with(variant: Variant) -> EngineSettings:
        return files.with_settings(spec_type="none", **best | variant).engine_settings

    best: Variant = {}
    best |= _fastest(threads, lambda v: bench(file, engine_with(v), 1, 8, 0, n_repeats).decode_tokens_per_second)
    best |= _fastest(widths, lambda v: bench(file, engine_with(v), n_prompt, 1, 0, n_repeats).prefill_tokens_per_second)
    return best | _fastest_drafting(compare_drafters(files.with_settings(**best), prompts, n_tokens, n_repeats))


def recipe_text(settings: Settings, best: Variant) -> str:
    """Return a recipe of what won and of every other setting that is not at its default, with absolute paths."""
    document: dict[str, Any] = {"version": VERSION, "description": "Tuned for this machine by ggtool tune"}
    for setting in fields(Settings):
        key, value = setting.name, getattr(settings, setting.name)
        if value == setting.default or key in ("spec_type", "spec_draft_n_max", "spec_ngram_mod_n_max"):
            continue
        if setting.metadata["about"].is_path and not value.startswith(sources.PREFIX):
            value = str(system.expand_home(value).absolute())
        document[key] = f"{value / 2**20:f}MiB" if setting.type in (Size, Size | None) else value
        if isinstance(value, dict):  # a recipe has no tables
            document[key] = json.dumps(value)
    return tomli_w.dumps(document | best)
