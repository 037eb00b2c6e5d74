"""What can be checked in the manual without running a model."""

import re
import runpy
import shlex

import pytest
import typer.main
from markdown_it import MarkdownIt
from support.manual import ROOT, blocks, commands, lines, service_command

from ggtool.cli.app import app
from ggtool.recipe.files import load_recipe
from ggtool.recipe.llama_flags import foreign_flags

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
GGTOOL = typer.main.get_group(app)
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def parsed(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def spans(page):
    return [child for token in parsed(page) for child in token.children or ()]


def links(page):
    """Return each link within the repository, as a file and an anchor."""
    targets = (each.attrs.get("href") or each.attrs.get("src") for each in spans(page))
    local = (target.partition("#") for target in targets if target and not target.startswith("http"))
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in local]


def anchors(page):
    """Return the anchors that GitHub makes of a page's headings."""
    tokens = parsed(page)
    titles = (tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def parse_as_ggtool(line):
    """Give each ggtool command in a line of shell to the real parser, which raises if it is wrong."""
    for found in re.finditer(r"(?:^|\| |/)ggtool ([^<>|]*)", line.strip()):
        command, words = GGTOOL, shlex.split(found[1], comments=True)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context("ggtool", words)


@every_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = [(to, anchor) for to, anchor in links(page) if not to.exists() or (anchor and anchor not in anchors(to))]
    assert broken == []


def test_the_readme_lists_every_page_and_the_architecture_every_maintainers_page():
    for index, folder in (("README.md", "docs"), ("docs/dev/architecture.md", "docs/dev")):
        assert {*(ROOT / folder).glob("*.md")} - {to for to, _ in links(ROOT / index)} <= {ROOT / index}


def test_the_code_names_only_pages_that_exist():
    files = [file for folder in ("src", "benchmarks", ".github") for file in (ROOT / folder).rglob("*")]
    texts = (file.read_text("utf-8") for file in files if file.suffix in (".py", ".toml", ".yml", ".js", ".md"))
    named = {name for text in texts for name in re.findall(r"\bdocs/[\w/-]+\.\w+", text)}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_every_example_in_the_manual_and_in_help_is_a_valid_command():
    helps = (
        command.help for command in (GGTOOL, *GGTOOL.commands.values(), *GGTOOL.commands["cache"].commands.values())
    )
    examples = [line for text in helps for line in lines(text.partition("Examples:")[2])]
    for line in [*examples, *(line for page in PAGES for line in commands(page)), service_command()]:
        parse_as_ggtool(line)
    with pytest.raises(typer.TyperException, match="--ctx"):
        parse_as_ggtool("cat a | ggtool chat --ctx 8")


def test_every_flag_that_a_users_page_names_exists():
    every_command = [*GGTOOL.commands.values(), *GGTOOL.commands["cache"].commands.values()]
    known = {flag for command in every_command for each in command.params for flag in each.opts + each.secondary_opts}
    known |= {flag for each in foreign_flags() for flag in each.spellings} | {
        "--help",
        "--install",
        "--reinstall",
        "--user",
    }
    codes = (each.content for page in ROOT.glob("docs/*.md") for each in spans(page) if each.type == "code_inline")
    assert {flag for code in codes for flag in re.findall(r"(?<!\S)--[a-z][a-z-]+", code)} - known == set()


def test_the_example_recipe_loads(tmp_path):
    (tmp_path / "mine.toml").write_text(blocks(ROOT / "docs/recipes.md", "toml")[0])
    assert load_recipe(str(tmp_path / "mine.toml")).settings["model"] == str(tmp_path / "bonsai-mtp.gguf")


def test_every_client_is_told_the_context_of_the_walks_recipe():
    context = load_recipe(re.search(r"--recipe (\S+)", service_command())[1]).settings["ctx_size"]
    text = "".join((ROOT / f"docs/{name}.md").read_text("utf-8") for name in ("getting-started", "clients"))
    told = re.findall(r'(?:CONTEXT_TOKENS=|context_window = |"context": |"max_input_tokens": )(\d+)', text)
    assert told == [str(context)] * 4


def test_the_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs/dev/write_reference.py"))
    assert script["PAGE"].read_text("utf-8") == script["reference"](), "run python docs/dev/write_reference.py"
