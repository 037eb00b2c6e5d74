"""`--help`, and the advice for a mistyped flag."""

import re

import pytest
import typer.main
from typer.testing import CliRunner

from ggtool.cli.app import app

COMMANDS = typer.main.get_group(app).commands


def shown(line, expect=0):
    result = CliRunner().invoke(app, line.split(), prog_name="ggtool")
    assert result.exit_code == expect, result.output
    return result.output


def test_the_list_of_commands_has_the_whole_of_each_summary():
    listed = " ".join(shown("--help").split())
    for name, command in COMMANDS.items():
        assert " ".join([name, *command.help.partition("\n\n")[0].split()]) in listed


def test_the_common_flags_come_first_and_short_help_has_only_those():
    full, brief = shown("serve --help"), shown("serve -h")
    assert full.index("--port") < full.index("\nServer:") < full.index("--api-prefix") < full.index("\nExamples:")
    assert "--port" in brief and "--api-prefix" not in brief and len(brief.splitlines()) < 70


@pytest.mark.parametrize("name", [*sorted(COMMANDS.keys() - {"cache"}), "cache list", "cache clean"])
def test_help_ends_with_examples(name):
    assert re.search(rf"\nExamples:\n(  .*\n)*  .*ggtool {name}.*\n(  .*\n)*\Z", shown(f"{name} --help"))


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("serve --ctx 8", "--ctx. Did you mean --ctx-size?"),
        ("chat -ctx 8", "-ctx. Did you mean --ctx-size?"),
        ("chat --ctx_size=8", "--ctx_size. Did you mean --ctx-size?"),
        ("serve --ctk q8_0", "--ctk. Did you mean -ctk?"),
        ("serve -port 80", "-port. Did you mean --port?"),
        ("serve --prot 80", "--prot. Did you mean --port?"),
        ("serve --key k", "--key. Did you mean --api-key?"),
        ("run --max-tokens 8", "--max-tokens. Did you mean --n-predict?"),
        ("bench --port 80", "--port. Only these commands take it: serve."),
        ("cache clean --dryrun", "--dryrun. Did you mean --dry-run?"),
        ("serve -zz", "-zz."),
    ],
)
def test_a_mistyped_flag_gets_the_likely_one(line, advice):
    assert shown(line, expect=2).endswith(f"No such option: {advice}\n")


@pytest.mark.parametrize("line", ["run -p --ctx -h", "run -c8 -n -1 -h", "inspect -h -- --odd.gguf"])
def test_a_value_is_not_taken_for_a_flag(line):
    assert shown(line).startswith("Usage:")
