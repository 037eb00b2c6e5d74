"""`ggtool pull`."""

from dataclasses import replace
from typing import Annotated

import typer

from ggtool.cli.options import Json, print_json, takes_settings
from ggtool.recipe.schema import Settings


@takes_settings("Model", "Runtime", "Drafting", "Images")
def pull(
    settings: Settings,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what it would download and write.")] = False,
    no_check: Annotated[
        bool, typer.Option("--no-check", help="Prepare it even if it would not start on this machine now.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Download, graft and repack a model without serving it, and print the path of its file."""
    from ggtool.resolve.model_file import checked_preparation, plan_preparation

    settings = settings if settings.repack_cache == "off" else replace(settings, repack_cache="on")
    preparation = (
        plan_preparation(settings) if dry_run or no_check else checked_preparation(settings, is_for_later=True)
    )
    paths = {} if dry_run else {key: str(file.path) for key, file in preparation.run().items()}
    if as_json:
        steps = [{"action": step.action, "bytes": step.n_bytes} for step in preparation.steps]
        totals = {"download_bytes": preparation.download_bytes, "disk_bytes": preparation.disk_bytes}
        print_json(paths | {"steps": steps} | totals)
    else:
        print("\n".join(paths.values() or preparation.describe() or ["nothing to prepare"]))
