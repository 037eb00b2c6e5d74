"""What `ggtool bench --spec` and `ggtool tune` share, and the former's report."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ggtool.cli.options import print_json
from ggtool.errors import GgtoolError
from ggtool.formats.typed_text import read_typed_file
from ggtool.recipe.schema import Settings

REPLY_TOKENS = 192
PromptFiles = Annotated[
    list[Path] | None,
    typer.Option(
        "--prompt-file",
        "-f",
        metavar="FILE",
        help="A message to compare drafters on, instead of the built-in three. Repeatable.",
    ),
]


def read_prompts(paths: list[Path] | None) -> dict[str, str]:
    from ggtool.measure.workloads import WORKLOADS

    prompts = {str(path): read_typed_file(path) for path in paths or ()}
    if empty := [path for path, text in prompts.items() if not text]:
        raise GgtoolError(f"{empty[0]}: a prompt must not be empty")
    return prompts or WORKLOADS


def print_comparison(
    settings: Settings, paths: list[Path] | None, n_tokens: int, n_repeats: int, as_json: bool
) -> None:
    from ggtool.measure.draft_bench import compare_drafters, flags_of
    from ggtool.resolve.preparation import prepare_files

    prompts = read_prompts(paths)
    results = compare_drafters(prepare_files(settings), prompts, n_tokens, n_repeats)
    if as_json:
        print_json([asdict(result) for result in results])
    for workload in () if as_json else prompts:
        print(f"{workload}\n{'tok/s':>9}{'speed-up':>10}{'tok/pass':>10}{'accepted':>11}  {'text':<9}settings")
        for r in (result for result in results if result.workload == workload):
            text = {True: "same", False: "DIFFERS", None: "sampled"}[r.same_text]
            print(
                f"{r.tokens_per_second:>9.2f}{r.speed_up:>10.2f}{r.tokens_per_pass:>10.2f}"
                f"{f'{r.accepted}/{r.drafted}':>11}  {text:<9}{flags_of(r.settings)}"
            )
    if any(result.same_text is False for result in results):
        raise GgtoolError("drafting changed the text; run `ggtool doctor`")
