"""`ggtool graft`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from ggtool.cli.options import Json, print_json
from ggtool.progress import format_bytes


def graft(
    file: Annotated[Path, typer.Argument(help="The trunk, or with --strip a grafted file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The GGUF file to write.")],
    head: Annotated[
        Path | None, typer.Option(help="A head-only GGUF, a whole donor GGUF, or safetensors with mtp.* tensors.")
    ] = None,
    strip: Annotated[bool, typer.Option("--strip", help="Take the head off, giving back the trunk.")] = False,
    head_norms: Annotated[
        Literal["auto", "raw", "shifted"], typer.Option(help="Whether a safetensors head's norms have their +1 yet.")
    ] = "auto",
    as_json: Json = False,
) -> None:
    """Put an MTP draft head on a trunk, or take it off again."""
    if strip == (head is not None):
        raise typer.BadParameter("give one of --head and --strip")
    from ggtool.weights import graft as library

    if head is not None:
        grafted = library.graft(file.expanduser(), head.expanduser(), output.expanduser(), head_norms)
        result, detail = asdict(grafted), f"{grafted.head_tensors} head tensors on the trunk {grafted.trunk_sha256}"
    else:
        stripped = library.strip(file.expanduser(), output.expanduser())
        verdict = "as recorded" if stripped.verified else "not the original trunk's: it was converted after the graft"
        result, detail = asdict(stripped), f"SHA-256 {stripped.sha256}, {verdict}"
    if as_json:
        return print_json(result)
    print(f"{output}: {format_bytes(result['bytes'])}, {detail}")
