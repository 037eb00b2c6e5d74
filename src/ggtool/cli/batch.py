"""`ggtool batch`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ggtool import system
from ggtool.cli.client import Source, SystemPrompt, takes_model
from ggtool.cli.options import Json, print_json
from ggtool.formats.typed_text import argument_text

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 300  # for a server that restarts or is full
SOME_LINES_FAILED = 3  # the exit code, where 1 is a batch that stopped and 2 is a bad flag


@contextmanager
def _without_cache_misses() -> Iterator[None]:
    """Keep the prompt cache from explaining, for every line, that it differs from the line before."""
    cache_log = logging.getLogger("ggtool.engine.cache.prompt_cache")
    cache_log.setLevel(logging.NOTSET if log.isEnabledFor(logging.DEBUG) else logging.WARNING)
    try:
        yield
    finally:
        cache_log.setLevel(logging.NOTSET)


@takes_model("Model", "Runtime", "Drafting", "Images", "Sampling", "Output", "Chat", also_for_server=["parallel"])
def batch(
    source: Source,
    prompts: Annotated[
        str, typer.Option("--input", "-i", metavar="FILE", help="The prompts, one to a line; - is standard input.")
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="The answers, to write or resume. Default: print them."),
    ] = None,
    system_prompt: SystemPrompt = "",
    as_json: Json = False,
) -> None:
    """Answer a file of prompts, several at a time.

    A line is plain text, or a JSON object with `prompt` or `messages`, an optional `id`, and any other field of a chat
    completion. -np lines run at once; with --url the default is the server's slots.

    Each answer is a line of JSON, in the input's order. It has `id`, `input_hash`, and either `error` or `model`,
    `content`, `reasoning_content`, `tool_calls`, `finish_reason` and `usage`.

    Run the same command again to resume. It exits 3 if it finished and some line has an `error`, and 1 if it stopped.
    With -o, --json prints the counts `lines` and `errors`.

    Examples:
        ggtool batch --recipe demo -i prompts.txt -o answers.jsonl -np 4
        ggtool batch --url localhost:8080 -i reviews.txt --system "Rate this." -jf schema.json
    """
    from ggtool.chat.batch.job import run_batch
    from ggtool.chat.batch.prompts import Prompts

    path = None if prompts == "-" else system.expand_home(prompts)
    output = None if output in (None, Path("-")) else system.expand_home(str(output))
    lines = Prompts(path, argument_text("--system", system_prompt), source.request_fields)
    n_at_once = source.settings.parallel if "parallel" in source.given else None
    with _without_cache_misses():
        tally = run_batch(lines, output, partial(source.open, PATIENCE_SECONDS), n_at_once)
    log.info("%s", f"{tally.n_lines - tally.n_errors:,} of {tally.n_lines:,} lines are answered")
    if as_json and output:
        print_json({"lines": tally.n_lines, "errors": tally.n_errors})
    if tally.n_errors:
        raise typer.Exit(SOME_LINES_FAILED)
