"""Getting started, outside the checkout, after each of the manual's ways to install. Each builds the last commit."""

import shutil
import subprocess
import sys

import pytest
from support.manual import INSTALLS, README, ROOT, WALK, Reader, commands, follow_the_walk

pytestmark = [pytest.mark.network, pytest.mark.skipif(not shutil.which("uv"), reason="the manual installs with uv")]


def install_line(page, part):
    return next(command for command in commands(page) if command.startswith(INSTALLS[0]) and part in command)


@pytest.mark.parametrize("source", ["git", "wheel", "clone"])
def test_the_walk_works_after_installing(source, tmp_path):
    programs, clone, home = tmp_path / "bin", tmp_path / "clone", tmp_path / "home"
    subprocess.run(["git", "clone", "-q", ROOT, clone], check=True)
    home.mkdir()
    places = {"UV_TOOL_DIR": tmp_path / "tools", "UV_TOOL_BIN_DIR": programs, "GGTOOL_CACHE": tmp_path / "cache"}
    with Reader(home, programs, REPO=clone.as_uri(), **{name: str(path) for name, path in places.items()}) as reader:
        if source == "git":
            reader.type(install_line(WALK, "$REPO"))
        elif source == "clone":
            reader.type(f"cd '{clone}' && {install_line(README, '.[cuda]')}")
        else:
            subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", home, clone], check=True)
            reader.env["WHEEL"] = str(next(home.glob("*.whl")))
            reader.type(install_line(ROOT / "docs/install.md", "WHEEL"))
        shutil.rmtree(clone)
        assert reader.type("command -v ggtool") == f"{programs / 'ggtool'}\n"
        follow_the_walk(reader)
