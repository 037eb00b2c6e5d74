"""Options that several commands share."""

import functools
import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from ggtool import system
from ggtool.cli.log import configure_log
from ggtool.recipe.llama_flags import find_variable, nearest_value, unescaped
from ggtool.recipe.schema import Settings, flag_of
from ggtool.recipe.setting import GROUP_TITLES, About, Group
from ggtool.recipe.values import TYPES, choices_of, is_repeated, is_switch, parse_value, placeholder_of

Command = Callable[..., None]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
_RECIPE = typer.Option(
    "--recipe",
    metavar="NAME|FILE",
    help="Take settings from a recipe; flags override them. `auto` picks the recipe that suits this machine.",
)
_MODEL = typer.Argument(metavar="MODEL", help="The same as --model.", show_default=False)
_HF = typer.Option(
    "--hf-repo",
    "-hf",
    metavar="REPO[:QUANT]",
    help="A GGUF model on Hugging Face, as llama.cpp names it.",
    rich_help_panel=GROUP_TITLES["Model"],
)
_VERBOSE = typer.Option(
    "--verbose",
    "--log-verbose",
    "-v",
    help="Also log the machine's details, the start-up checks and each request. Keys and prompts are never logged.",
    rich_help_panel="Log",
)
_TIMESTAMPS = typer.Option(
    "--log-timestamps",
    envvar="LLAMA_ARG_LOG_TIMESTAMPS",
    show_envvar=False,
    help="Start each log line with the date and time.",
    rich_help_panel="Log",
)
# `--help` lists these first, in this order, and the other settings under the title of their group.
_COMMON = (
    "model",
    "host",
    "port",
    "alias",
    "api_key",
    "ctx_size",
    "parallel",
    "backend",
    "threads",
    "vision",
    "temp",
    "n_predict",
    "reasoning",
    "sleep_idle_seconds",
    "models_dir",
)
_ABOUT: dict[str, About] = {setting.name: setting.metadata["about"] for setting in fields(Settings)}


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2))


def parse_flag(flag: str, kind: Any, text: str | list[str]) -> Any:
    try:
        return parse_value(kind, text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None


def _spellings(key: str) -> tuple[list[str], list[str]]:
    """Return the flags that set `key`, and those that turn it off if it is a switch."""
    flags = [flag_of(key), *_ABOUT[key].aliases]
    if not is_switch(TYPES[key]):
        return flags, []
    on = [flag for flag in flags if not flag.lstrip("-").startswith("no-")]
    off = [f"--no-{flag[2:]}" for flag in on if flag.startswith("--")]
    return on, off + [flag for flag in flags if flag not in on + off]


def _parameter(name: str, kind: Any, option: object, default: object = None) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])


def _setting_parameter(key: str) -> inspect.Parameter:
    (on, off), about, default = _spellings(key), _ABOUT[key], getattr(Settings, key)
    help, _, said_default = about.help.partition(" Default: ")
    help += f" One of {', '.join(choices)}." if (choices := choices_of(TYPES[key])) else ""
    if default is not None:
        said_default = f"{('on' if default else 'off') if off else default}."
    help += f" Default: {said_default}" if said_default else ""
    option = functools.partial(
        typer.Option, help=help, rich_help_panel=None if key in _COMMON else GROUP_TITLES[about.group]
    )
    if off:
        return _parameter(key, bool | None, option(*on, *(f" /{flag}" for flag in off), show_default=False))
    kind = list[str] | None if is_repeated(TYPES[key]) else str | None
    return _parameter(key, kind, option(*on, metavar="PATH" if about.is_path else placeholder_of(TYPES[key])))


def _given_values(arguments: dict[str, str | bool | list[str] | None]) -> Iterator[tuple[str, Any]]:
    """Yield each setting that a flag gives, or else a variable."""
    for key, value in arguments.items():
        on, off = _spellings(key)
        if isinstance(value, list):
            yield key, parse_flag(on[0], TYPES[key], list(map(unescaped, value)))
        elif found := (find_variable(on) if value is None else (on[0], str(value))):
            yield key, parse_flag(found[0], TYPES[key], nearest_value(key, *found))
        elif find_variable(off):
            yield key, False


def given_keys(context: typer.Context) -> set[str]:
    """Return the settings that the command line or a variable gave, and not a recipe."""
    given = context.params | {"model": context.params["first"] or context.params["model"]}
    has_flag = {key for key in _ABOUT if given.get(key) not in (None, (), [])}
    return has_flag | {key for key in _ABOUT if any(map(find_variable, _spellings(key)))}


@contextmanager
def _on_threads(n_threads: int | None) -> Iterator[None]:
    """Set the thread count for the whole command, converting and repacking included."""
    system.use_cores(n_threads)
    try:
        yield
    finally:
        system.use_cores(None)


def takes_threads(command: Command) -> Command:
    """Give `--threads` to a command that takes no other setting."""

    @functools.wraps(command)
    def run(threads: str | None, **arguments: Any) -> None:
        with _on_threads(dict(_given_values({"threads": threads})).get("threads")):
            command(**arguments)

    own = inspect.signature(command).parameters.values()
    vars(run)["__signature__"] = inspect.Signature([*own, _setting_parameter("threads")])
    return run


def _settings(recipe: str | None, flags: dict[str, Any], only_plans: bool, is_server: bool) -> Settings:
    from ggtool.recipe.files import AUTO, resolve_settings

    if recipe != AUTO or is_server:  # a model's own process chooses, since a GPU's driver never leaves a process
        return resolve_settings(recipe, flags)
    from ggtool.resolve.auto_recipe import choose_recipe

    return choose_recipe(flags, only_plans)


def _only_model(flag: str | None, first: str | None, hf_repo: str | None) -> str | None:
    from ggtool.hub.sources import of_hf_flag

    named = [each for each in (flag, first, hf_repo and of_hf_flag(hf_repo)) if each is not None]
    if len(named) > 1:
        raise typer.BadParameter(f"{named[1]!r} is a second model, beside {named[0]!r}", param_hint="MODEL")
    return named[0] if named else None


def _refuse_to_replace_inputs(output: Path, recipe: str | None, settings: Settings) -> None:
    """Guard the recipe and each file that it or a flag names. A command sees only the files that were made of them."""
    from ggtool.formats.output import refuse_to_replace

    named = [recipe, *(getattr(settings, key) for key, about in _ABOUT.items() if about.is_path)]
    refuse_to_replace(system.expand_home(output), (system.expand_home(name) for name in named if name))


def takes_settings(*groups: Group, only_plans: bool = False) -> Callable[[Command], Command]:
    """Give a command MODEL, `--recipe` and the flags of `groups`. Its first argument gets them, as `Settings`."""
    keys = [key for group in GROUP_TITLES if group in groups for key, about in _ABOUT.items() if about.group == group]
    added = [_parameter("first", str | None, _MODEL), _parameter("recipe", str | None, _RECIPE)]
    added += [_setting_parameter(key) for key in _COMMON if key in keys]
    added += [_setting_parameter(key) for key in keys if key not in _COMMON]
    added += [_parameter("hf_repo", str | None, _HF)] * ("Server" not in groups)  # there it is one of llama-server's
    added += [_parameter("verbose", bool, _VERBOSE, False), _parameter("log_timestamps", bool, _TIMESTAMPS, False)]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(first: str | None, recipe: str | None, **arguments: Any) -> None:
            configure_log(arguments.pop("verbose"), arguments.pop("log_timestamps"))
            arguments["model"] = _only_model(arguments["model"], first, arguments.pop("hf_repo", None))
            flags = dict(_given_values({key: arguments.pop(key) for key in keys}))
            settings = _settings(recipe, flags, only_plans, is_server="Server" in groups)
            if output := arguments.get("output"):
                _refuse_to_replace_inputs(output, recipe, settings)
            with _on_threads(settings.threads):
                command(settings if "Images" in groups else settings.text_only(), **arguments)

        own = list(inspect.signature(command).parameters.values())[1:]
        vars(run)["__signature__"] = inspect.Signature([*own, *added])
        return run

    return decorate
