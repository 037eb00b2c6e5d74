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
    from ggtool.resolve.files import find_files
    from ggtool.resolve.preparation import describe_steps, run_steps, step_totals, with_checked_steps, with_repacking

    settings = settings if settings.repack_cache == "off" else replace(settings, repack_cache="on")
    files = find_files(settings, needs_head=True)
    files = (
        with_repacking(files, settings.backend) if dry_run or no_check else with_checked_steps(files, is_for_later=True)
    )
    paths = {} if dry_run else {key: str(part.file.path) for key, part in run_steps(files).parts.items()}
    if as_json:
        steps = [{"action": step.action, "bytes": step.n_bytes} for step in files.steps]
        download_bytes, disk_bytes = step_totals(files)
        print_json(paths | {"steps": steps, "download_bytes": download_bytes, "disk_bytes": disk_bytes})
    else:
        print("\n".join(paths.values() or describe_steps(files) or ["nothing to prepare"]))
