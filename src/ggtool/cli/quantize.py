"""`ggtool quantize`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ggtool.cli.options import Json, parse_flag, print_json
from ggtool.progress import format_bytes
from ggtool.recipe.model_keys import WeightType
from ggtool.recipe.values import choices_of


def quantize(
    source: Annotated[str, typer.Argument(help="A GGUF file, a Hugging Face folder, or hf:OWNER/REPO.")],
    type_name: Annotated[
        str, typer.Option("--type", metavar="TYPE", help=f"One of {', '.join(choices_of(WeightType))}.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The GGUF file to write.")],
    lossy: Annotated[
        bool, typer.Option("--lossy", help="Round dense weights to ternary, which ruins most models.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Convert, quantize or repack a model's weights."""
    type_name = parse_flag("--type", WeightType, type_name)
    from ggtool.weights import quantize as library

    result = library.quantize(source, type_name, output.expanduser(), lossy)
    if as_json:
        return print_json(asdict(result))
    counts = ", ".join(f"{count} {name}" for name, count in sorted(result.tensor_types.items()))
    print(f"{output}: {format_bytes(result.bytes)}, tensors: {counts}")
