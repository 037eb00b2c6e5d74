"""`ggtool plan`."""

from contextlib import closing
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

from ggtool.cli.options import Json, print_json, takes_settings
from ggtool.progress import format_gib
from ggtool.recipe.schema import Settings

if TYPE_CHECKING:
    from ggtool.engine.build.plan import Plan

_BAR_WIDTH = 60
_LABELS = {"head": "drafter", "kv": "KV cache", "recurrent": "recurrent state", "vision": "image encoder"}
_MARKS = {
    "weights": "W",
    "head": "H",
    "kv": "K",
    "recurrent": "R",
    "scratch": "S",
    "graphs": "G",
    "vision": "V",
    "reserve": "-",
}


def _bar(items: dict[str, int], budget: int) -> str:
    edges = [round(_BAR_WIDTH * total / budget) for total in accumulate(items.values(), initial=0)]
    marks = "".join(_MARKS[item] * (end - start) for item, (start, end) in zip(items, pairwise(edges), strict=True))
    return f"[{marks:<{_BAR_WIDTH}}]"


def _make_plan(settings: Settings) -> "Plan":
    from ggtool.resolve.devices import plan_on, planning_target
    from ggtool.resolve.files import find_files

    files = find_files(settings, header_only=True)
    with closing(planning_target(settings)) as target:
        return plan_on(target, files)


def describe_plan(settings: Settings) -> dict[str, Any]:
    return _fields(_make_plan(settings))


def _fields(plan: "Plan") -> dict[str, Any]:
    return {
        "backend": plan.backend,
        "n_ctx": plan.n_ctx,
        "kv_vram_cells": plan.kv_vram_cells,
        "cache_type_k": plan.cache_types[0],
        "cache_type_v": plan.cache_types[1],
        "device_bytes": plan.device_bytes,
        "device_budget_bytes": plan.budget.device_bytes,
        "host_bytes": plan.host_bytes,
        "disk_bytes": plan.disk_bytes,
        "prompt_cache_bytes": plan.cache_bytes,
        "image_encoder": plan.image_encoder,
        "items": plan.items,
    }


@takes_settings("Model", "Runtime", "Drafting", "Images", only_plans=True)
def plan(settings: Settings, as_json: Json = False) -> None:
    """Show the memory that serving a model would take.

    It reads only the model's header. With --vram-free or --vram it needs no GPU, so it can plan for any card. It
    exits 1 if the model does not fit, and names the nearest settings that do.

    With --json, `items` has the bytes of `weights`, `head`, `kv`, `recurrent`, `scratch`, `graphs`, `vision` and
    `reserve`. `device_bytes` is their sum, and `device_budget_bytes` its limit. `host_bytes`, `disk_bytes` and
    `prompt_cache_bytes` are what it needs elsewhere. Of `n_ctx` tokens, `kv_vram_cells` are in fast memory.
    `image_encoder` is `device`, `host` or null. It also has `backend`, `cache_type_k` and `cache_type_v`.

    Examples:
        ggtool plan --recipe auto
        ggtool plan --recipe 12gb-262k --backend cuda --vram-free 10.75GiB
    """
    result = _fields(made := _make_plan(settings))
    if as_json:
        return print_json(result)
    items, budget = result["items"], result["device_budget_bytes"]
    print(f"{result['backend']}: {result['n_ctx']:,} positions, {result['kv_vram_cells']:,} of them in the fast tier")
    print(f"{made.describe_cache()}\n")
    for item, n_bytes in items.items():
        print(f"{_MARKS[item]} {_LABELS.get(item, item):<16}{format_gib(n_bytes):>10}")
    print(f"  {'total':<16}{format_gib(result['device_bytes']):>10} of {format_gib(budget)}")
    print(f"\n{_bar(items, budget)}\n")
    for label, key in (("host memory", "host_bytes"), ("prompt cache", "prompt_cache_bytes"), ("disk", "disk_bytes")):
        if result[key]:
            print(f"  {label:<16}{format_gib(result[key]):>10}")
    if result["image_encoder"]:
        print(f"\nImages are encoded on the {result['image_encoder']}.")
