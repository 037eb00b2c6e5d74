"""A package fits on a screen. import-linter holds the other rules of the layout."""

import runpy
from pathlib import Path

import pytest

import ggtool

MAX_MODULES = 12
EXEMPT = {"cli"}  # cli has one module for each command


def test_no_package_has_more_than_a_dozen_modules_at_one_level():
    root = Path(ggtool.__file__).parent
    packages = {marker.parent.relative_to(root).as_posix(): marker.parent for marker in root.rglob("__init__.py")}
    sizes = {name: len(list(folder.glob("[!_]*.py"))) for name, folder in packages.items()}
    assert {name for name, size in sizes.items() if size > MAX_MODULES} <= EXEMPT
    assert sizes["cli"] > MAX_MODULES  # so the count finds modules


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("soak/test_*.py")), ids=lambda path: path.stem)
def test_a_soak_test_loads_though_the_default_run_leaves_it_out(path):
    assert any(name.startswith("test_") for name in runpy.run_path(str(path)))
