"""`ggtool graft`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ggtool import system
from ggtool.cli.options import Json, parse_flag, print_json, takes_threads
from ggtool.errors import GgtoolError
from ggtool.progress import format_bytes
from ggtool.recipe.values import TYPES, choices_of
from ggtool.weights.weight_types import DenseType

_HEAD_FORM = {"--head-type", "--head-norms", "--embed-copy"}
# The flag that says what to do, and the others that go with it. The first one given decides.
_JOBS = {
    "--strip": {"--output"},
    "--extract": {"--output", "--head", *_HEAD_FORM},
    "--head": {"--output", "--replace", "--verify", "--backend", *_HEAD_FORM},
    "--verify": {"--backend"},
}


def _check_flags(flags: dict[str, object]) -> None:
    given = {flag for flag, value in flags.items() if value}
    job = next((flag for flag in _JOBS if flag in given), None)
    if job is None:
        raise typer.BadParameter("give one of --head, --strip, --extract and --verify")
    if stray := given - _JOBS[job] - {job}:
        raise typer.BadParameter(f"{min(stray)} does not go with {job}" + " alone" * (job == "--verify"))
    if "--output" in _JOBS[job] - given:
        raise typer.BadParameter(f"{job} needs --output")


def _hash_verdict(is_verified: bool) -> str:
    return "as recorded" if is_verified else "unchecked: ggtool did not graft this file, or it was converted afterwards"


def _verify(path: Path, backend: str, result: dict[str, Any], as_json: bool) -> None:
    from ggtool.measure.verify import LEAST_ACCEPTANCE, verify

    verdict = verify(path, backend)
    if as_json:
        print_json(result | asdict(verdict) | {"acceptance": verdict.acceptance})
    else:
        print(f"trunk: SHA-256 {verdict.trunk_sha256}, {_hash_verdict(verdict.trunk_verified)}")
        print(f"head: {verdict.n_accepted} of {verdict.n_drafted} drafts accepted ({verdict.acceptance:.0%})")
    if verdict.acceptance < LEAST_ACCEPTANCE:
        raise GgtoolError(
            f"{path}: under {LEAST_ACCEPTANCE:.0%} of drafts were accepted, so this head does not belong on this "
            "trunk; if it came from safetensors, check --head-norms"
        )


@takes_threads
def graft(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="The trunk, or a file that has a head: a path or hf:OWNER/REPO/FILE.")
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="The GGUF file to write.")
    ] = None,
    head: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="The head: a GGUF file of its own, a whole GGUF model that has one, or safetensors with mtp.* "
            "tensors. From hf:OWNER/REPO[/FILE][@REV], only the head is downloaded.",
        ),
    ] = None,
    head_type: Annotated[
        str | None,
        typer.Option(
            metavar="TYPE",
            help=f"Quantize the head: one of {', '.join(choices_of(DenseType))}. "
            "Otherwise it keeps its types, but one that ggtool cannot run becomes Q8_0.",
        ),
    ] = None,
    head_norms: Annotated[
        Literal["auto", "raw", "shifted"],
        typer.Option(help="Whether a safetensors head stores its norm weights as w (raw) or 1 + w (shifted)."),
    ] = "auto",
    embed_copy: Annotated[
        bool,
        typer.Option(
            "--embed-copy",
            help="Give the head its own embedding, for runtimes that cannot undo the trunk's rotation. "
            "ggtool does not need it.",
        ),
    ] = False,
    replace: Annotated[bool, typer.Option("--replace", help="Replace the head that FILE has with --head.")] = False,
    strip: Annotated[bool, typer.Option("--strip", help="Remove the head, and write the original trunk.")] = False,
    extract: Annotated[
        bool, typer.Option("--extract", help="Write only the head, as GGUF: --head if given, or else FILE's own.")
    ] = False,
    verify: Annotated[
        bool,
        typer.Option(
            "--verify",
            help="Check the trunk's hash, then generate 96 tokens with drafts. Exit 1 if the hash differs or under "
            "25% of drafts are accepted; the output file stays.",
        ),
    ] = False,
    backend: Annotated[str | None, typer.Option(metavar="NAME", help="Where --verify runs. Default: auto.")] = None,
    as_json: Json = False,
) -> None:
    """Add an MTP draft head to a model, check it, or remove it.

    The model without its head is called the trunk. The head must match the trunk's architecture, shapes, RoPE settings
    and vocabulary, and must not be rotated.

    Examples:
        ggtool graft trunk.gguf --head head.gguf -o fast.gguf --verify
        ggtool graft fast.gguf --strip -o trunk.gguf
        ggtool graft fast.gguf --extract -o head.gguf
    """
    _check_flags(
        {"--output": output, "--head": head, "--head-type": head_type, "--head-norms": head_norms != "auto"}
        | {"--embed-copy": embed_copy, "--replace": replace, "--strip": strip, "--extract": extract}
        | {"--verify": verify, "--backend": backend}
    )
    head_type = head_type and parse_flag("--head-type", DenseType, head_type)
    backend = parse_flag("--backend", TYPES["backend"], backend or "auto")
    from ggtool.hub import sources

    if output is None:
        return _verify(sources.local_path(file), backend, {}, as_json)
    from ggtool.rewrite.graft import job as library
    from ggtool.rewrite.graft.head_form import HeadForm

    path, output, form = sources.locate(file), system.expand_home(output), HeadForm(head_norms, head_type, embed_copy)
    if extract:
        result = asdict(library.extract(path, output, sources.locate(head) if head else None, form))
        detail = f"{result['head_tensors']} head tensors"
    elif head:
        result = asdict(library.graft(path, sources.locate(head), output, form, swap=replace))
        detail = f"{result['head_tensors']} head tensors on the trunk {result['trunk_sha256']}"
    else:
        result = asdict(library.strip(path, output))
        detail = f"SHA-256 {result['sha256']}, {_hash_verdict(result['verified'])}"
    if not as_json:
        print(f"{output}: {format_bytes(result['bytes'])}, {detail}", flush=True)
    if verify:
        _verify(output, backend, result, as_json)
    elif as_json:
        print_json(result)
