"""`ggtool cache`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from ggtool.cli.help import Command, CommandGroup
from ggtool.cli.options import Json, print_json
from ggtool.errors import GgtoolError
from ggtool.progress import format_bytes

if TYPE_CHECKING:
    from ggtool.store.contents import Listed

cache = typer.Typer(cls=CommandGroup, no_args_is_help=True, help="Show or free the disk space that ggtool uses.")


def _show(listed: "list[Listed]", outcome: str, as_json: bool) -> None:
    from ggtool.system import cache_folder

    n_bytes = sum(entry.bytes for entry in listed)
    if as_json:
        return print_json({"folder": str(cache_folder()), "bytes": n_bytes, "entries": list(map(asdict, listed))})
    for entry in listed:
        print(f"{entry.id:<16}  {entry.kind:<8}{format_bytes(entry.bytes):>10}  {entry.source}")
    print(f"{format_bytes(n_bytes)} {outcome} {cache_folder()} and the hub's cache")


@cache.command("list", cls=Command)
def list_entries(as_json: Json = False) -> None:
    """List the entries of the cache folder.

    The kinds are `hub` (downloads), `models` (converted and grafted files), `repacked` (weights in the order that the
    kernels read), `prompts` (from --cache-disk), `training` (unfinished train-head jobs) and `kernels` (compiled GPU
    code and its timings).

    Examples:
        ggtool cache list --json
    """
    from ggtool.store.contents import list_cache

    _show(list_cache(), "in", as_json)


@cache.command(cls=Command)
def clean(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="NAME", help="An id, a kind, or part of a source's name. Default: everything."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would go.")] = False,
    as_json: Json = False,
) -> None:
    """Remove entries. ggtool fetches or makes them again when it needs them.

    It leaves what other tools downloaded, and exits 1 if an entry stays because it is in use. `hub` leaves a download
    that is served as it is, such as bonsai-2.5 or an image encoder, unless you name that too.

    Examples:
        ggtool cache clean hub --dry-run
        ggtool cache clean prompts
        ggtool cache clean bonsai-2.5
    """
    from ggtool.store.contents import clean_cache

    removed, busy = clean_cache(names or (), dry_run)
    _show(removed, "would be freed in" if dry_run else "freed in", as_json)
    if busy:
        raise GgtoolError(f"not removed, because another ggtool is writing it or has it open: {'; '.join(busy)}")
