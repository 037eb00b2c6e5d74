"""`ggtool bench`."""

from dataclasses import asdict
from typing import Annotated

import typer

from ggtool.cli.options import Json, print_json, takes_settings
from ggtool.recipe.schema import Settings


@takes_settings("Model", "Runtime", "Drafting")
def bench(
    settings: Settings,
    prompt_tokens: Annotated[
        int, typer.Option("--prompt-tokens", "-p", min=1, max=1 << 20, help="Tokens in the timed prefill.")
    ] = 64,
    decode_tokens: Annotated[
        int, typer.Option("--decode-tokens", "-n", min=1, max=4096, help="Decode steps in each repeat.")
    ] = 8,
    depth: Annotated[
        int, typer.Option("--depth", "-d", min=0, max=1 << 22, help="Further tokens to read before decoding.")
    ] = 0,
    repeats: Annotated[int, typer.Option("--repeats", "-r", min=1, max=100, help="Runs to take the median of.")] = 3,
    as_json: Json = False,
) -> None:
    """Time prefill, decoding and the verification of drafts."""
    from ggtool.workflows import bench as library
    from ggtool.workflows.model_file import open_model_file

    report = library.bench(open_model_file(settings), settings.engine(), prompt_tokens, decode_tokens, depth, repeats)
    if as_json:
        return print_json(asdict(report))
    costs = {f"verify {rows} rows": ms for rows, ms in report.verify_ms.items() if rows > 1}
    if report.draft_ms is not None:
        costs["draft 1 token"] = report.draft_ms
    print(f"{report.model} on {report.backend}")
    print(f"{f'prefill {report.prefill_tokens}':<15}{report.prefill_tokens_per_second:>9.2f} tok/s")
    print(f"{'decode':<15}{report.decode_tokens_per_second:>9.2f} tok/s")
    for label, ms in costs.items():
        print(f"{label:<15}{ms:>9.1f} ms, {ms / report.verify_ms[1]:.2f} decode steps")
