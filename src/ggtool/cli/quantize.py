"""`ggtool quantize`."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from ggtool import system
from ggtool.cli.options import Json, parse_flag, print_json, takes_threads
from ggtool.errors import GgtoolError
from ggtool.progress import format_bytes
from ggtool.recipe.values import choices_of
from ggtool.weights.weight_types import SingleType, WeightType

if TYPE_CHECKING:
    from ggtool.rewrite.quantize.job import Quantized

_Backend = Literal["auto", "cpu", "cuda", "opencl"]


def _parse_rule(text: str) -> tuple[re.Pattern[str], str]:
    pattern, _, type_name = text.rpartition("=")
    if not pattern.strip():
        raise typer.BadParameter(f"{text!r} is not PATTERN=TYPE, such as ffn_down=Q6_K", param_hint="--tensor-type")
    try:
        return re.compile(pattern.strip(), re.IGNORECASE), parse_flag("--tensor-type", SingleType, type_name)
    except re.error as error:
        raise typer.BadParameter(f"{pattern!r} is no regular expression: {error}", param_hint="--tensor-type") from None


def _counts(tensor_types: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in sorted(tensor_types.items()))


def _print_result(result: "Quantized") -> None:
    print(f"{result.output or 'dry run'}: {format_bytes(result.bytes)}, tensors: {_counts(result.tensor_types)}")
    width = max(len(group.name) for group in result.groups)
    print(f"{'group':<{width}} {'before':>9} {'after':>9} {'bits':>6} {'error':>7}  tensors")
    for group in (*result.groups, result.total):
        error = "-" if group.error is None else f"{group.error:.2%}" if group.error else "0"
        print(
            f"{group.name:<{width}} {format_bytes(group.source_bytes):>9} {format_bytes(group.bytes):>9} "
            f"{8 * group.bytes / group.weights:>6.2f} {error:>7}  {_counts(group.tensor_types)}"
        )


def _repack(path: Path, backend: str, is_quiet: bool) -> dict[str, object]:
    from ggtool.backends.repack_cache import repacked_bytes, write_repacked
    from ggtool.formats.gguf_read import read_gguf
    from ggtool.resolve.preparation import layout_for

    model, layout = read_gguf(path), layout_for(backend)
    if layout is None:
        raise GgtoolError(f"the {backend} back end has no order of its own to repack into")
    write_repacked(model, layout)
    n_bytes = repacked_bytes(model, layout)
    if not is_quiet:
        print(f"{path}: {format_bytes(n_bytes)} cached in the order of the {layout.name} kernels")
    return {"backend": layout.name, "bytes": n_bytes}


@takes_threads
def quantize(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A GGUF file, safetensors, a Hugging Face folder, or hf:OWNER/REPO.")
    ],
    type_name: Annotated[
        str | None, typer.Option("--type", metavar="TYPE", help=f"One of {', '.join(choices_of(WeightType))}.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="The GGUF file to write.")
    ] = None,
    tensor_types: Annotated[
        list[str] | None,
        typer.Option(
            "--tensor-type",
            metavar="PATTERN=TYPE",
            help="Give TYPE to the matrices whose names match a regular expression. Repeatable; the first match wins.",
        ),
    ] = None,
    imatrix: Annotated[
        str | None, typer.Option("--imatrix", metavar="FILE", help="An importance matrix from llama-imatrix.")
    ] = None,
    unrotate: Annotated[
        bool, typer.Option("--unrotate", help="Fold the Hadamard rotation into the weights. The type defaults to F16.")
    ] = False,
    trunk: Annotated[
        str | None,
        typer.Option("--trunk", metavar="MODEL", help="The model that a safetensors head or drafter was made for."),
    ] = None,
    head_norms: Annotated[
        Literal["auto", "raw", "shifted"],
        typer.Option("--head-norms", case_sensitive=False, help="As in `ggtool graft`."),
    ] = "auto",
    lossy: Annotated[
        bool, typer.Option("--lossy", help="Round dense weights to ternary, which ruins most models.")
    ] = False,
    backend: Annotated[
        str | None,
        typer.Option(
            "--repack",
            metavar="BACKEND",
            help="Also cache the repacked weights of the output, or else of SOURCE, for a quick start on one of "
            f"{', '.join(choices_of(_Backend))}.",
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the types and sizes, without reading any weights.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Convert a model to GGUF, or change its tensor types.

    It ends with a table of each group of tensors. There `bits` is bits per weight, and `error` is the RMS change of the
    rounded weights, relative to their RMS size.

    Examples:
        ggtool quantize hf:HuggingFaceTB/SmolLM2-135M-Instruct --type Q8_0 -o smol.gguf
        ggtool quantize in.gguf --type Q4_K_M --tensor-type ffn_down=Q6_K -o out.gguf
        ggtool quantize bonsai-2.5 --type Q2_0 -o for-llama-cpp.gguf
    """
    type_name = None if type_name is None else parse_flag("--type", WeightType, type_name)
    backend = None if backend is None else parse_flag("--repack", _Backend, backend)
    rules = list(map(_parse_rule, tensor_types or []))
    if not (type_name or rules or unrotate):
        if not backend or output or imatrix or trunk or dry_run:
            raise typer.BadParameter("say what the weights should become", param_hint="--type")
        from ggtool.hub import sources

        repacked = _repack(sources.local_path(source), backend, as_json)
        return print_json({"repacked": repacked}) if as_json else None
    if output is None and not dry_run:
        raise typer.BadParameter("name the file to write, or pass --dry-run", param_hint="--output")
    from ggtool.rewrite.quantize import job as library
    from ggtool.rewrite.type_choice import TypeRule

    options = library.Options([TypeRule(*rule) for rule in rules], imatrix, unrotate, trunk, head_norms)
    if output is None or dry_run:
        result = library.dry_run(source, type_name, options)
    else:
        result = library.quantize(source, type_name, system.expand_home(output), lossy, options)
    if not as_json:
        _print_result(result)
    extra = {"repacked": _repack(Path(result.output), backend, as_json)} if backend and result.output else {}
    if as_json:
        print_json(asdict(result) | extra)
