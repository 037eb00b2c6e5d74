"""No command replaces its input, shows a secret to others, or drops a setting or a text in silence."""

import logging
import shutil

import pytest
from support.files import CHAT_TEMPLATE, HEAD, TRUNK
from support.platforms import IS_WINDOWS
from typer.testing import CliRunner

from ggtool import system
from ggtool.cli.app import app
from ggtool.errors import GgtoolError
from ggtool.formats.output import whole_or_nothing
from ggtool.measure import tune
from ggtool.recipe.llama_flags import in_our_terms
from ggtool.recipe.schema import Settings
from ggtool.server.pool.folder import Folder

has_modes = pytest.mark.skipif(IS_WINDOWS, reason="Windows has no mode bits")
RECIPE = '# mine\napi_key = "secret"\nbackend = "cpu"\nmodel = "trunk.gguf"\nhead = "head.gguf"\n'


@pytest.fixture
def recipe(tmp_path):
    shutil.copy(TRUNK, tmp_path / "trunk.gguf"), shutil.copy(HEAD, tmp_path / "head.gguf")
    (path := tmp_path / "r.toml").write_text(RECIPE, "utf-8")
    return path


@pytest.mark.parametrize("command", ["tune", "train-head"])
@pytest.mark.parametrize("name", ["r.toml", "trunk.gguf", "head.gguf"])
def test_no_input_is_replaced(recipe, command, name):
    before = (path := recipe.with_name(name)).read_bytes()
    result = CliRunner().invoke(app, [command, "--recipe", str(recipe), "-o", str(path)])
    assert "would overwrite an input" in str(result.exception) and path.read_bytes() == before


@has_modes
def test_a_tuned_recipe_with_a_key_is_private(recipe, monkeypatch):
    monkeypatch.setattr(tune, "tune", lambda *_: {"threads": 1})
    CliRunner().invoke(app, ["tune", "--recipe", str(recipe), "-o", str(path := recipe.with_name("tuned.toml"))])
    assert "secret" in path.read_text("utf-8") and path.stat().st_mode & 0o777 == 0o600


@has_modes
@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_a_private_file_stays_private_when_it_is_replaced(tmp_path, monkeypatch, has_unnamed_files):
    if not has_unnamed_files:
        monkeypatch.setattr(system, "open_unnamed", lambda *_: None)
    (path := tmp_path / "mine").touch(0o600)
    with whole_or_nothing(path, 1, ()) as file:
        file.write(b"a")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"a", 0o600)


def test_a_model_whose_recipe_has_a_key_is_not_served_without_one(recipe):
    with pytest.raises(GgtoolError, match="asks for a key, and the server has none"):
        Folder(Settings(models_dir=str(recipe.parent)), {}).find("r").read_launch()


@pytest.mark.parametrize("flag", [["--models-preset", "a.ini"], ["--cors-methods", "GET"]])
def test_a_flag_that_would_be_dropped_is_refused_by_name(flag):
    with pytest.raises(GgtoolError, match=f"{flag[0]} is not supported"):
        in_our_terms(["--models-dir", ".", *flag], {"--models-dir": True})


def test_flags_that_can_be_met_are():
    assert in_our_terms(["--cors-methods", "GET,POST", "-mmu", "hf.co/a/b"], {}) == ["--mmproj", "hf.co/a/b"]


@pytest.mark.parametrize(
    ("arguments", "line"),
    [
        (["run", "-p", "a", "-n", "2"], "the reply was cut at the limit of -n"),
        (["chat", "-n", "16", "--reasoning-budget", "3"], "a thought was cut at 3 tokens"),
    ],
)
def test_a_cut_is_logged(caplog, monkeypatch, arguments, line):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr("ggtool.cli.chat._user_lines", lambda: ["a"])
    template = ["--chat-template-file", str(CHAT_TEMPLATE)] * (arguments[0] == "chat")
    CliRunner().invoke(app, [*arguments, *template, str(TRUNK), "-ngl", "0", "-c", "256", "--ignore-eos"])
    assert line in caplog.text
