"""The files of the prompt cache on disk, and their budget."""

import os
import stat
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.platforms import IS_WINDOWS

from ggtool.store import prompts as module
from ggtool.store.entries import Entry
from ggtool.store.prompts import PromptFolder

PARTS = [np.arange(5, dtype=np.uint8), np.zeros(0, np.uint8), np.ones(3, np.uint8)]
KILOBYTE = [np.zeros(1000 - 24, np.uint8)]  # with its head


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("GGTOOL_CACHE", str(tmp_path))
    return tmp_path / "prompts"


def folder_of(model, max_bytes=4500):
    return PromptFolder(Entry.of("prompts", model), model, max_bytes)


def fill(folder, ages):
    for name, seconds in ages.items():
        folder.write(f"{name}.page", KILOBYTE, ())
        os.utime(folder.path / f"{name}.page", (10**9 - seconds,) * 2)


def held(home):
    return "".join(sorted(path.stem for path in home.glob("*/*.page")))


def test_version_1_has_the_documented_bytes():
    (folder := folder_of("a")).write("x.point", PARTS, ())
    body = b"".join(size.to_bytes(8, "little") for size in (5, 0, 3)) + b"\0\1\2\3\4\1\1\1"
    head = b"ggpc\1\0\0\0" + zlib.crc32(b"x.point" + body).to_bytes(4, "little") + b"\3\0\0\0"
    assert (folder.path / "x.point").read_bytes() == head + body
    assert [part.tolist() for part in folder.read("x.point", 3, 5)] == [part.tolist() for part in PARTS]


def test_any_flipped_bit_cut_addition_or_other_name_is_found_and_the_file_removed():
    (folder := folder_of("a")).write("x.point", PARTS, ())
    good = (folder.path / "x.point").read_bytes()
    flipped = (good[:at] + bytes([good[at] ^ 1 << bit]) + good[at + 1 :] for at in range(len(good)) for bit in range(8))
    cases = [("x.point", data) for data in (*flipped, *(good[:at] for at in range(len(good))), good + b"\0")]
    for name, data in (*cases, ("y.point", good)):
        (folder.path / name).write_bytes(data)
        assert folder.read(name, 3, 5) is None and not (folder.path / name).exists()


def test_models_share_one_budget_and_the_oldest_go_first(home):
    one, other = folder_of("one"), folder_of("other")
    fill(one, {"a": 50, "b": 50})
    fill(other, {"c": 60, "d": 70})
    other.touch(["d.page", "gone.page"])
    fill(other, {"e": 0})
    assert held(home) == "abde"
    fill(other, {"f": 0})
    assert held(home) == "adef"  # a sequence loses its end first
    other.write("g.page", KILOBYTE, {"a.page", "f.page"})
    assert held(home) == "adfg"
    with pytest.raises(OSError, match="used up"):
        other.write("h.page", [np.zeros(3000, np.uint8)], {"a.page", "f.page"})
    assert held(home) == "adfg"


def test_writers_at_once_keep_to_the_budget(home):
    def write(model):
        for index in range(25):
            folder_of(model).write(f"{model}{index}.page", KILOBYTE, ())

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, "abc"))
    assert len(list(home.glob("*/*.page"))) == 4


def test_a_start_applies_a_smaller_budget_and_clears_up_after_a_kill(home):
    fill(folder_of("one"), {"a": 3})
    fill(folder_of("other"), {"b": 2, "c": 1})
    (home / "unfinished").write_bytes(b"half")
    (home / "bytes").write_bytes(b"")
    for _ in range(2):
        folder_of("other", 2500).tidy()
    assert held(home) == "bc" and not (home / "unfinished").exists() and not folder_of("one").path.exists()


def test_it_leaves_room_on_the_disk(home, monkeypatch):
    fill(folder := folder_of("one"), {"a": 2, "b": 1})
    monkeypatch.setattr(module, "free_bytes", lambda _: (256 << 20) + 500)
    fill(folder, {"c": 0})
    assert held(home) == "bc"
    monkeypatch.setattr(module, "free_bytes", lambda _: 1 << 20)
    with pytest.raises(OSError, match="the disk is full"):
        fill(folder, {"d": 0})


def test_a_file_that_is_open_on_windows_is_passed_over_and_still_counts(home, monkeypatch):
    def unlink(path, original=Path.unlink, **options):
        if path.name == "a.page":
            raise PermissionError
        original(path, **options)

    fill(folder := folder_of("one"), {"a": 4, "b": 3, "c": 2, "d": 1})
    if not IS_WINDOWS:
        monkeypatch.setattr(Path, "unlink", unlink)
    with (folder.path / "a.page").open("rb"):
        fill(folder, {"e": 0})
    assert held(home) == "acde"


@pytest.mark.skipif(IS_WINDOWS, reason="Windows has access lists, not modes")
def test_only_the_owner_can_read_it(home):
    home.mkdir(0o755)
    (folder := folder_of("one")).tidy()
    fill(folder, {"a": 0})
    assert [stat.S_IMODE(path.stat().st_mode) for path in (home, folder.path, folder.path / "a.page")] == [
        0o700,
        0o700,
        0o600,
    ]
