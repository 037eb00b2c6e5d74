"""`ggtool recipes`."""

from typing import Annotated

import typer

from ggtool.cli.options import Json, print_json


def recipes(
    name: Annotated[
        str | None,
        typer.Argument(metavar="NAME|FILE", help="A bundled recipe, or a file to check. Default: list them all."),
    ] = None,
    as_json: Json = False,
) -> None:
    """List the bundled recipes, print one, or check your own.

    A recipe is a TOML file of settings. Its keys are the long flags, as in ctx_size = 8192.

    Examples:
        ggtool recipes
        ggtool recipes 12gb-262k > mine.toml
        ggtool recipes mine.toml
    """
    from ggtool.recipe.files import bundled_recipes, load_recipe

    found = bundled_recipes() if name is None else [load_recipe(name)]
    if as_json:
        described = [{"name": r.name, "description": r.description, "settings": r.settings} for r in found]
        print_json(described if name is None else described[0])
    elif name is None:
        width = max(len(recipe.name) for recipe in found)
        for recipe in found:
            print(f"{recipe.name:<{width}}  {recipe.description}")
    else:
        print(found[0].text.rstrip())
