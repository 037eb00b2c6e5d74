"""`ggtool ps`."""

import logging
from typing import Any

from ggtool.cli.client import Key, ServerUrl, link_to
from ggtool.cli.options import Json, print_json
from ggtool.progress import format_gib

log = logging.getLogger(__name__)

_HEADINGS = ["MODEL", "STATUS", "BACKEND", "VRAM", "RAM", "CONTEXT", "BUSY SLOTS", "WAITING"]


def _cells(model: dict[str, Any]) -> list[str]:
    memory = [format_gib(n_bytes) if n_bytes else "-" for n_bytes in (model["vram_bytes"], model["ram_bytes"])]
    slots = [f"{model['n_ctx']:,}", f"{model['busy_slots']} of {model['total_slots']}"] if model["n_ctx"] else ["-"] * 2
    name = "".join(filter(str.isprintable, model["model"]))
    return [name, model["status"], model["backend"] or "-", *memory, *slots, str(model["waiting"])]


def ps(url: ServerUrl = None, key: Key = None, as_json: Json = False) -> None:
    """Show the models that a running server holds, with their memory and slots.

    It wakes none. VRAM is from the model's memory plan, and RAM is what its process holds now. CONTEXT is the window
    of each slot.

    Examples:
        ggtool ps
        ggtool ps --url http://workstation:8080 --json
    """
    link = link_to(url, key)
    running = link.ask("/ps")
    if as_json:
        return print_json(running)
    if not running["models"]:
        return log.info("%s has no model loaded", link.url)
    rows = [_HEADINGS, *map(_cells, running["models"])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
