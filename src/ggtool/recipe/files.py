"""Recipe files: TOML whose keys are the settings."""

import re
import tomllib
from dataclasses import dataclass, fields, replace
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from ggtool import system
from ggtool.errors import GgtoolError, nearest, shortened
from ggtool.formats.typed_text import read_typed_file
from ggtool.hub import sources
from ggtool.recipe.llama_flags import with_implications
from ggtool.recipe.schema import Settings
from ggtool.recipe.values import TYPES, parse_value

VERSION = 2
AUTO = "auto"  # the recipe that stands for whichever other suits the machine
MAX_CHARACTERS = 1 << 20
# Each spelling that someone may try, and the key to suggest for it.
_SPELLINGS = {key: key for key in (*TYPES, "version", "description")} | {
    alias.lstrip("-"): setting.name for setting in fields(Settings) for alias in setting.metadata["about"].aliases
}
_PATHS = {setting.name for setting in fields(Settings) if setting.metadata["about"].is_path}
_SOURCES = ("model", "head", "model_draft", "mmproj")  # these may be short names or pasted addresses


@dataclass(frozen=True)
class Recipe:
    name: str
    description: str
    settings: dict[str, Any]
    text: str


def _bundled() -> dict[str, Traversable]:
    files = resources.files("ggtool").joinpath("recipes").iterdir()
    return {file.name.removesuffix(".toml"): file for file in files if file.name.endswith(".toml")}


def bundled_recipes() -> list[Recipe]:
    return [load_recipe(name) for name in sorted(_bundled())]


def _line_at_fault(text: str, problem: str) -> str:
    """Return the line that a TOML error names, quoted so that an invisible character shows."""
    if not (number := re.search(r"at line (\d+)", problem)):
        return ""
    line = shortened(text.split("\n")[int(number[1]) - 1].strip(" "), 80)
    return f": {line!r}" + "; write a Windows path in single quotes" * ("\\" in line)


def _migrated(name: str, document: dict[str, Any]) -> dict[str, Any]:
    """Return the keys as the current version has them. Only version 1 has `keep_head_type`."""
    if str(version := document.pop("version", 1)) == "1":
        return {key: value for key, value in document.items() if key.replace("-", "_") != "keep_head_type"}
    if str(version) != str(VERSION):
        raise GgtoolError(f"{name}: recipe version {version!r} is not supported; this ggtool reads up to {VERSION}")
    return document


def _parse(name: str, text: str) -> Recipe:
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise GgtoolError(f"{name}: not valid TOML: {error}{_line_at_fault(text, str(error))}") from None
    document = _migrated(name, document)
    description, settings = str(document.pop("description", "")), {}
    for written, value in document.items():
        key = written.replace("-", "_")
        if isinstance(value, dict):
            raise GgtoolError(f"{name}: [{written}] is a table; a recipe's keys all stand at the top level")
        if key not in TYPES:
            raise GgtoolError(
                f"{name}: unknown key {written!r}; did you mean {_SPELLINGS[nearest(key.lower(), _SPELLINGS)]!r}?"
            )
        if key in settings:
            raise GgtoolError(f"{name}: {key} is set twice")
        try:
            settings[key] = parse_value(TYPES[key], value)
        except ValueError as error:
            raise GgtoolError(f"{name}: {written}: {error}") from None
    return Recipe(name, description, settings, text)


def _spelt_out(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    return {key: sources.spelt_out(settings[key], folder) for key in _SOURCES if settings.get(key)}


def load_recipe(name: str) -> Recipe:
    """Read a bundled recipe by its name, or any other by its path."""
    bundled = _bundled()
    if name in bundled:
        return _parse(name, bundled[name].read_text("utf-8"))
    path = system.expand_home(name)
    if not path.exists() or path.is_dir():
        raise GgtoolError(f"{name}: no such recipe file; the nearest bundled recipe is {nearest(name, bundled)!r}")
    recipe = _parse(name, read_typed_file(name, max_characters=MAX_CHARACTERS))
    recipe.settings.update(_spelt_out(recipe.settings, path.parent))
    for key in _PATHS & recipe.settings.keys():
        if not (value := recipe.settings[key]).startswith(sources.PREFIX):
            recipe.settings[key] = str(path.parent / system.expand_home(value))
    return recipe


def with_flags(keys: dict[str, Any], flags: dict[str, Any]) -> Settings:
    """Return the settings of a recipe's keys, with the flags laid over them."""
    keys = keys | flags
    return with_implications(Settings(**keys | _spelt_out(keys, Path())))


def resolve_settings(recipe_name: str | None, flags: dict[str, Any]) -> Settings:
    """Return the settings for a command: flags win over the recipe, and the recipe over the defaults."""
    return with_flags(load_recipe(recipe_name).settings if recipe_name else {}, flags)


def with_grammar_read(settings: Settings) -> Settings:
    """Replace the path of a grammar or a schema with its contents."""
    if path := settings.grammar_file:
        settings = replace(settings, grammar=read_typed_file(path))
    if path := settings.json_schema_file:
        try:
            settings = replace(settings, json_schema=parse_value(TYPES["json_schema"], read_typed_file(path)))
        except ValueError as error:
            raise GgtoolError(f"{path}: not a JSON schema: {error}") from None
    return replace(settings, grammar_file=None, json_schema_file=None)
