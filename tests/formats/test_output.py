import errno
import subprocess
import sys

import pytest
from support.platforms import link_or_skip

from ggtool import system
from ggtool.errors import GgtoolError
from ggtool.formats.output import whole_or_nothing


@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_a_full_disk_keeps_the_old_file_and_leaves_no_other(tmp_path, monkeypatch, has_unnamed_files):
    if not has_unnamed_files:
        monkeypatch.setattr(system, "open_unnamed", lambda folder, mode: None)
    path = tmp_path / "out.gguf"
    with whole_or_nothing(path, 3, []) as file:
        file.write(b"old")
    with pytest.raises(GgtoolError, match=r"not written.*No space"), whole_or_nothing(path, 3, []) as file:
        file.write(b"new")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("out.gguf", b"old")]


@pytest.mark.skipif(sys.platform != "linux", reason="needs files without a name")
def test_a_kill_leaves_nothing(tmp_path):
    script = """
import os, pathlib
from ggtool.formats.output import whole_or_nothing
with whole_or_nothing(pathlib.Path("out.gguf"), 1, []) as file:
    file.write(bytes(1 << 20))
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -9
    assert not list(tmp_path.iterdir())


def test_targets_that_would_lose_something_are_refused(tmp_path):
    source = tmp_path / "in.gguf"
    source.write_bytes(b"model")
    (tmp_path / "hard").hardlink_to(source)
    cases = [(tmp_path / name, 1, "overwrite an input") for name in ("in.gguf", "hard")]
    cases += [
        (tmp_path, 1, "regular file"),
        (tmp_path / "a/b", 1, "does not exist"),
        (tmp_path / "big", 2**60, "no space"),
    ]
    for path, n_bytes, message in cases:
        with pytest.raises(GgtoolError, match=message), whole_or_nothing(path, n_bytes, [source]):
            pass
    assert source.read_bytes() == b"model"


def test_a_link_to_an_input_is_refused(tmp_path):
    (source := tmp_path / "in.gguf").write_bytes(b"model")
    link_or_skip(tmp_path / "soft", source)
    with pytest.raises(GgtoolError, match="overwrite an input"), whole_or_nothing(tmp_path / "soft", 1, [source]):
        pass


def test_a_file_is_replaced_once_its_reader_has_let_go(tmp_path, monkeypatch):
    """Only Windows makes it wait."""
    (path := tmp_path / "note").write_bytes(b"old")
    with path.open("rb") as reader:
        monkeypatch.setattr(system.time, "sleep", lambda _: reader.close())
        with whole_or_nothing(path, 3, []) as file:
            file.write(b"new")
    assert path.read_bytes() == b"new"
