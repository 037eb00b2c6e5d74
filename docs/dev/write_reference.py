"""Write docs/reference.md from the settings. Run it after you add a setting or change its help."""

import re
from dataclasses import fields
from pathlib import Path
from typing import Any

import typer.main

from ggtool.cli.app import app
from ggtool.recipe.schema import Settings, flag_of
from ggtool.recipe.setting import GROUP_TITLES, Group
from ggtool.recipe.values import TYPES, choices_of

PAGE = Path(__file__).parents[1] / "reference.md"
OPENING = """<!-- Written by dev/write_reference.py. Edit the settings, not this page. -->
# Flags and recipe keys

Each flag here is also a [recipe](recipes.md) key: `--ctx-size 8192` is `ctx_size = 8192`. To turn a switch off, put
`no-` before its name, as in `--no-webui`, or set it to `false` in a recipe. `ggtool COMMAND --help` shows which of
these a command takes, with their other spellings and the command's own flags.
"""


def _as_markdown(text: str) -> str:
    """Put flags and patterns in code spans, where no character is markup."""
    return re.sub(r"`[^`]*`|(?<![\w-])(--?[a-z][a-z-]*|hf:[^\s,]+|\*)", lambda found: f"`{found[0].strip('`')}`", text)


def _rows(group: Group, options: dict[str, Any]) -> list[str]:
    rows, first_with_choices = [], {}
    for setting in fields(Settings):
        about, option = setting.metadata["about"], options[setting.name]
        if about.group != group:
            continue
        names = [flag_of(setting.name), *(name for name in option.opts if not name.startswith("--"))]
        meaning = about.help.partition(" Default: ")[0]
        default = option.help.partition(" Default: ")[2].removesuffix(".")
        if choices := choices_of(TYPES[setting.name]):
            first = first_with_choices.setdefault(choices, names[0])
            meaning += f" One of {', '.join(choices)}." if first == names[0] else f" Choices as for {first}."
        rows.append(_as_markdown(f"| {', '.join(names)} | {default} | {meaning} |").replace("|  |", "| |"))
    return rows


def reference() -> str:
    options = {option.name: option for option in typer.main.get_group(app).commands["serve"].params}
    sections = [
        "\n".join([f"## {title}\n", "| Flag | Default | Meaning |", "|---|---|---|", *_rows(group, options), ""])
        for group, title in GROUP_TITLES.items()
    ]
    return "\n".join([OPENING, *sections])


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8", newline="\n")
