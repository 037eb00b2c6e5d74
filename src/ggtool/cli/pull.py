"""`ggtool pull`."""

from dataclasses import replace
from typing import Annotated

import typer

from ggtool.cli.options import Json, print_json, takes_settings
from ggtool.recipe.schema import Settings


@takes_settings("Model", "Runtime", "Drafting", "Images")
def pull(
    settings: Settings,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the steps and their sizes.")] = False,
    no_check: Annotated[
        bool, typer.Option("--no-check", help="Skip the memory and GPU checks, as when the card is busy now.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Download and prepare a model, without serving it.

    It prints the path of the prepared model, and of the drafter if there is one. It is safe to interrupt, and to run
    twice at once. Without a GPU, it checks the memory against the card that the recipe or --vram describes.

    Examples:
        ggtool pull --recipe auto --dry-run
        ggtool pull bonsai-2.5 --vision --no-check
    """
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
