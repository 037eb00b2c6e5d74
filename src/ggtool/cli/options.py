"""Options that several commands share."""

import functools
import inspect
import json
from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Annotated, Any

import typer

from ggtool.recipe.schema import Settings, flag_of
from ggtool.recipe.setting import About, Group
from ggtool.recipe.values import TYPES, choices_of, parse_value

Command = Callable[..., None]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
_RECIPE = typer.Option("--recipe", metavar="NAME|FILE", help="Settings from a recipe. Flags win.")


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2))


def parse_flag(flag: str, kind: Any, text: str) -> Any:
    try:
        return parse_value(kind, text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None


def _options(groups: tuple[Group, ...]) -> Iterator[tuple[str, object]]:
    yield "recipe", _RECIPE
    for setting in fields(Settings):
        about: About = setting.metadata["about"]
        if about.group not in groups:
            continue
        choices = choices_of(setting.type)
        help = about.help + (f" One of {', '.join(choices)}." if choices else "")
        help += f" Default: {setting.default}." if setting.default is not None else ""
        yield (
            setting.name,
            typer.Option(flag_of(setting.name), *about.aliases, metavar="VALUE", help=help),
        )


def takes_settings(*groups: Group) -> Callable[[Command], Command]:
    """Give a command `--recipe` and the flags of `groups`. It receives them as its first argument, `Settings`."""

    def decorate(command: Command) -> Command:
        added = [
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[str | None, option]
            )
            for name, option in _options(groups)
        ]

        @functools.wraps(command)
        def run(recipe: str | None, **arguments: Any) -> None:
            from ggtool.recipe.files import resolve_settings

            texts = {key: arguments.pop(key) for key in TYPES if key in arguments}
            flags = {key: parse_flag(flag_of(key), TYPES[key], text) for key, text in texts.items() if text is not None}
            command(resolve_settings(recipe, flags), **arguments)

        own = list(inspect.signature(command).parameters.values())[1:]
        vars(run)["__signature__"] = inspect.Signature([*own, *added])
        return run

    return decorate
