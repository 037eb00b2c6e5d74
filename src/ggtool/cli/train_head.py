"""`ggtool train-head`."""

import time
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ggtool import system
from ggtool.cli.options import Json, parse_flag, print_json, takes_settings
from ggtool.errors import GgtoolError
from ggtool.progress import format_bytes
from ggtool.recipe.schema import Settings
from ggtool.recipe.setting import Size

if TYPE_CHECKING:
    from ggtool.training.job import Report


def _print_table(report: "Report") -> None:
    verdict = report.verdict
    print(f"fitted to {report.tokens:,} tokens in {report.steps:,} steps; {report.minutes:.1f} minutes in all")
    print(f"on {verdict.prompts} unseen prompts, greedy, with {verdict.drafts} drafts and a {report.head_type} head:")
    print(f"{'':<11}{'tokens a round':>15}{'tok/s':>9}{'accepted':>13}")
    for name, score in (("no drafts", verdict.plain), ("before", verdict.before), ("after", verdict.after)):
        if score:
            accepted = f"{score.accepted}/{score.drafted}"
            print(f"{name:<11}{score.tokens_per_round:>15.3f}{score.tokens_per_second:>9.1f}{accepted:>13}")
    if report.output:
        print(f"{report.output}: {format_bytes(report.bytes)}")


@takes_settings("Model", "Runtime")
def train_head(
    settings: Settings,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The GGUF file to write the head to.")],
    prompts: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A file of prompts. Repeatable. Default: 2,200 built-in English prompts."),
    ] = None,
    minutes: Annotated[
        float, typer.Option(metavar="N", help="The time for the whole job, resumed runs included and downloads not.")
    ] = 60,
    steps: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="End the training after this many steps.")
    ] = None,
    data_limit: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="The most disk space for the answers. Default: 16GiB, or half of what is free."
        ),
    ] = None,
    prompt_tokens: Annotated[
        int, typer.Option(min=16, metavar="N", help="Cut the middle out of a longer prompt.")
    ] = 1024,
    as_json: Json = False,
) -> None:
    """Train an MTP draft head for a model.

    Training starts from --head if given, or else from the model's own head, or else from scratch. The model answers
    your prompts, and the head learns to predict those answers. A tenth of the conversations, at most 24, are kept back
    to judge it. After an interruption, the same command resumes.

    A --prompts file is UTF-8, has at most 256 million characters, and takes one of these forms. Duplicates count once.

    Text: a prompt on each line, or one in each part if lines of --- divide the file.

    JSON or JSONL chats: `messages` as in the OpenAI and Anthropic APIs, ShareGPT's `conversations`, a bare list of
    messages, or a session of Claude Code or Codex. Each user turn and each run of tool results is a prompt, with all
    that came before it, tools and calls included.

    JSON or JSONL records: strings, or objects with `prompt`, `instruction`, `question`, `text` or `input`. A record's
    `input` and `context` are added to its prompt, and `system` or `system_prompt` is its system prompt.

    .csv or .tsv: a record in each row, under a header with those names.

    Examples:
        ggtool train-head trunk.gguf --prompts chats.jsonl --minutes 60 -o head.gguf
        ggtool graft trunk.gguf --head head.gguf -o fast.gguf
    """
    if not 0 < minutes < 1e6:
        raise typer.BadParameter("it must be above 0, and under a million", param_hint="--minutes")
    data_bytes = None if data_limit is None else parse_flag("--data-limit", Size, data_limit)
    if not find_spec("torch"):
        raise GgtoolError("train-head needs PyTorch: install ggtool again with its `train` extra")
    started = time.monotonic()
    from ggtool.training import job

    files = tuple(map(system.expand_home, prompts or ()))
    order = job.Order(system.expand_home(output), files, minutes, steps, data_bytes, prompt_tokens)
    report = job.train_head(settings, order, started)
    if as_json:
        print_json(asdict(report))
    else:
        _print_table(report)
    if report.problem:
        raise GgtoolError(report.problem)
