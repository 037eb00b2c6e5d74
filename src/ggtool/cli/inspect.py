"""`ggtool inspect`."""

from typing import Annotated, Any

import typer

from ggtool.cli.options import Json, print_json
from ggtool.progress import format_bytes


def _sizes(part: dict[str, Any]) -> str:
    return f"{part['n_tensors']:,} tensors, {part['n_params']:,} weights, {format_bytes(part['bytes'])}"


def _lines(summary: dict[str, Any]) -> dict[str, object]:
    rotation, head = summary.get("rotation"), summary["draft_head"]
    lines = {
        "format": summary["format"] + (f", in {len(summary['files'])} files" if len(summary["files"]) > 1 else ""),
        "name": summary.get("name"),
        "architecture": summary.get("architecture"),
        "layers": summary.get("n_layers"),
        "width": summary.get("width"),
        "context": summary.get("n_ctx_train"),
        "vocabulary": summary.get("n_vocab"),
        "draft vocabulary": summary.get("n_draft_vocab"),
        "size": _sizes(summary),
        **{f"  {name}": _sizes(part) for name, part in summary["types"].items()},
        "rotation": "none",
        "draft head": "none",
    }
    if rotation:
        lines["rotation"] = (
            f"Hadamard in blocks of {rotation['block_size']}, on {rotation['n_matrices']} matrices"
            + " and the embedding" * rotation["embedding"]
            + ", which is also the output" * rotation["tied_output"]
        )
    if head:
        lines["draft head"] = f"MTP, {_sizes(head)} ({', '.join(head['types'])})"
        labels = {
            "origin": "origin",
            "origin_file": "origin file",
            "tool": "grafted by",
            "trunk_sha256": "trunk SHA-256",
        }
        lines |= {f"  {label}": head.get(key) for key, label in labels.items()}
    return lines


def inspect(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE", help="A GGUF or safetensors file, a Hugging Face folder, or hf:OWNER/REPO[/FILE][@REV]."
        ),
    ],
    as_json: Json = False,
) -> None:
    """Show a model's architecture, tensor types and draft head.

    It reads only the header, even of a remote file. --json also lists every tensor, with its shape in NumPy order.

    Examples:
        ggtool inspect model.gguf
        ggtool inspect bonsai-2.5 --json
    """
    from ggtool.hub.sources import locate
    from ggtool.measure.summary import summarize

    summary = summarize(locate(file))
    if as_json:
        return print_json(summary)
    for label, value in _lines(summary).items():
        if value is not None:
            # Names come from the file, and must not steer the terminal.
            print(f"{label:<17}{value if str(value).isprintable() else repr(value)}")
