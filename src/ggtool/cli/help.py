"""The layout of `--help`: flags and commands in sections, and examples at the end.

A command's docstring is its help. The first paragraph is its summary, and what follows a line "Examples:" is printed
as it stands. An option's or a command's section is its `rich_help_panel`.
"""

import inspect
from collections.abc import Iterable
from typing import Any

from typer.core import TyperCommand, TyperGroup

from ggtool.cli.typos import advice_for, first_unknown_flag
from ggtool.recipe.llama_flags import in_our_terms

Row = tuple[str, str]
_MAIN = "Options"


def _write_sections(formatter: Any, rows: Iterable[tuple[str, Row]]) -> None:
    sections: dict[str, list[Row]] = {}
    for title, row in rows:
        sections.setdefault(title, []).append(row)
    for title, each in sections.items():
        with formatter.section(title):
            formatter.write_dl(each, col_max=24)


def _section_of(item: Any) -> str:
    title = getattr(item, "rich_help_panel", None)
    return title if isinstance(title, str) else _MAIN


def _write_help(command: Any, ctx: Any, formatter: Any, rows: Iterable[tuple[str, Row]], last_line: str) -> None:
    description, _, examples = inspect.cleandoc(command.help or "").partition("\nExamples:\n")
    command.format_usage(ctx, formatter)
    formatter.write_paragraph()
    with formatter.indentation():
        formatter.write_text(description)
    _write_sections(formatter, rows)
    if last_line:
        formatter.write_paragraph()
        formatter.write_text(last_line)
    if examples:
        with formatter.section("Examples"):
            formatter.write("".join(f"  {line}\n" for line in inspect.cleandoc("\n" + examples).splitlines()))


class Command(TyperCommand):
    """A command whose `-h` shows only its main flags, and which suggests the flag that a mistyped one meant."""

    def flags(self, ctx: Any) -> dict[str, bool]:
        """Return every spelling of every flag, main ones first, and whether it takes a value."""
        options = [each for each in self.get_params(ctx) if each.param_type_name == "option"]
        return {
            name: not getattr(each, "is_flag", False)
            for each in sorted(options, key=lambda each: _section_of(each) != _MAIN)
            for name in each.opts + each.secondary_opts
        }

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["is_brief"] = "-h" in args
        if unknown := first_unknown_flag(args, self.flags(ctx)):
            siblings = getattr(ctx.parent and ctx.parent.command, "commands", {})
            owners = [
                name for name, each in siblings.items() if isinstance(each, Command) and unknown in each.flags(ctx)
            ]
            ctx.fail(advice_for(unknown, list(self.flags(ctx)), owners))
        return super().parse_args(ctx, args)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        arguments, options = [], []
        for each in self.get_params(ctx):
            if each.param_type_name == "argument":
                arguments.append(("Arguments", (each.metavar or str(each.name).upper(), getattr(each, "help", ""))))
            elif row := each.get_help_record(ctx):
                options.append((_section_of(each), row))
        main = [option for option in options if option[0] == _MAIN]
        others = [option for option in options if option[0] != _MAIN]
        if ctx.meta.get("is_brief") and others:
            return _write_help(self, ctx, formatter, arguments + main, f"--help lists {len(others)} more flags.")
        _write_help(self, ctx, formatter, arguments + main + others, "")


class LlamaCommand(Command):
    """A command that also takes the flags of llama-server that are not ours."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, in_our_terms(args, self.flags(ctx)))


class CommandGroup(TyperGroup):
    """A list of commands, each with the whole of its summary."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        rows = []
        for name, command in self.commands.items():
            title, summary = _section_of(command), inspect.cleandoc(command.help or "").partition("\n\n")[0]
            rows.append(("Commands" if title == _MAIN else title, (name, summary)))
        rows += [(_MAIN, row) for each in self.get_params(ctx) if (row := each.get_help_record(ctx))]
        _write_help(self, ctx, formatter, rows, f"`{ctx.command_path} COMMAND -h` explains a command.")
