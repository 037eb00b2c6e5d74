"""`ggtool run`."""

import logging
from typing import Annotated

import typer

from ggtool.cli.client import Source, takes_model
from ggtool.cli.options import Json, print_json
from ggtool.formats.typed_text import argument_text, read_typed_file
from ggtool.progress import format_timings

log = logging.getLogger(__name__)


@takes_model("Model", "Runtime", "Drafting", "Sampling", "Output")
def run(
    source: Source,
    prompt: Annotated[
        str, typer.Option("--prompt", "-p", metavar="TEXT", help="The text to continue, or - for standard input.")
    ],
    as_json: Json = False,
) -> None:
    """Continue some text, with no chat template.

    With --json it prints `content`, `tokens`, `stop_type`, `seed` and `timings`.

    Examples:
        ggtool run --recipe demo -p "Once upon a time" -n 64
        ggtool run --url localhost:8080 -p "def fibonacci(n):" --stop '\\n\\n'
    """
    from ggtool.chat.model import CUTS

    prompt = read_typed_file(None, newline="") if prompt == "-" else argument_text("--prompt", prompt)
    content, tokens = "", []
    for chunk in filter(None, source.open().stream("/completion", {"prompt": prompt})):
        content += chunk["content"]
        tokens += chunk["tokens"]
        if not as_json:
            print(chunk["content"], end="", flush=True)
    stop_type, timings = "context" if chunk["truncated"] else chunk["stop_type"], chunk["timings"]
    if as_json:
        figures = {"stop_type": stop_type, "seed": chunk["generation_settings"]["seed"], "timings": timings}
        return print_json({"content": content, "tokens": tokens} | figures)
    print(flush=True)
    if stop_type in CUTS:
        log.info("%s", CUTS[stop_type])
    log.info("%s", format_timings(timings))
