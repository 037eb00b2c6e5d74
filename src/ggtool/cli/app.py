"""The `ggtool` command. Commands import their libraries when they run, so that `--help` is instant."""

import io
import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from ggtool import __version__, system
from ggtool.cli.batch import batch
from ggtool.cli.bench import bench
from ggtool.cli.cache import cache
from ggtool.cli.chat import chat
from ggtool.cli.doctor import doctor
from ggtool.cli.eval import eval
from ggtool.cli.graft import graft
from ggtool.cli.help import Command, CommandGroup, LlamaCommand
from ggtool.cli.inspect import inspect
from ggtool.cli.log import start_log
from ggtool.cli.plan import plan
from ggtool.cli.ps import ps
from ggtool.cli.pull import pull
from ggtool.cli.quantize import quantize
from ggtool.cli.recipes import recipes
from ggtool.cli.run import run
from ggtool.cli.serve import serve
from ggtool.cli.train_head import train_head
from ggtool.cli.tune import tune
from ggtool.cli.unload import unload
from ggtool.errors import GgtoolError

COMMANDS: dict[str, list[Callable[..., object]]] = {
    "Run a model": [serve, chat, run, batch],
    "Manage a running server": [ps, unload],
    "Get and change models": [pull, recipes, inspect, graft, train_head, quantize],
    "Check and measure": [doctor, plan, eval, bench, tune],
}

app = typer.Typer(
    cls=CommandGroup,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # importing rich would add a third to the time that --help takes
    context_settings={"help_option_names": ["-h", "--help"]},
)
for section, commands in COMMANDS.items():
    for command in commands:
        app.command(cls=LlamaCommand if command is serve else Command, rich_help_panel=section)(command)
app.add_typer(cache, name="cache", rich_help_panel="Get and change models")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"ggtool {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run large ternary language models, such as Bonsai 2.5, on one workstation.

    Examples:
        ggtool chat --recipe demo     # chat with a small model, a 270 MB download
        ggtool doctor --recipe auto   # fetch Bonsai 2.5 (6.2 GB), and check it
        ggtool serve --recipe auto    # serve it on port 8080
    """


def main() -> None:
    # A locale or a Windows pipe may lack the model's characters, and Windows would write its \r\n as \r\r\n.
    for stream, errors in ((sys.stdout, "surrogateescape"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=errors, newline="\n")
    start_log()
    # numba's threads would spin between chunks, which slows a conversion on a busy machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Like Ctrl-C, so that temporary files are removed and a server says goodbye to its clients.
    system.on_stop_request(signal.default_int_handler)
    system.on_window_close(lambda: signal.raise_signal(signal.SIGINT))
    try:
        app(sys.argv[1:], prog_name="ggtool")  # left to itself, typer expands *, ~ and %NAME% on Windows
    except (GgtoolError, OSError, MemoryError) as error:
        logging.getLogger("ggtool").error("%s", " ".join(str(error).splitlines()) or "out of memory")
        sys.exit(1)
