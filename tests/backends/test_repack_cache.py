"""Weights that are kept on disk in kernel order."""

import hashlib
import os
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support.backends import Model, same_bits
from support.files import TRUNK, split

from ggtool import _native
from ggtool.backends.gpu.panels import GPU_PANELS
from ggtool.backends.panels import CPU_PANELS, PanelLayout
from ggtool.backends.repack_cache import is_repacked, repacked_bytes, write_repacked
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.tensors import StoredTensor, type_by_id
from ggtool.resolve.preparation import layout_for
from ggtool.store.entries import entries

TOKENS = [40, 41, 42]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GGTOOL_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def model(tmp_path):
    return Path(shutil.copy(TRUNK, tmp_path))


def panel_files():
    return [path for entry in entries("repacked") for path in entry.folder.glob("*.panels")]


@pytest.mark.parametrize("backend", ["cpu", "opencl"])
def test_a_start_from_the_cache_repacks_nothing_and_changes_no_bit(backend, tmp_path, monkeypatch):
    shard = split(TRUNK, tmp_path, 2)[0]
    cold = Model(shard, backend)
    expected = cold.logits(TOKENS)
    write_repacked(model := read_gguf(shard), layout := layout_for(backend))
    assert repacked_bytes(model, layout) == sum(path.stat().st_size for path in panel_files())
    monkeypatch.delattr(PanelLayout, "repack")
    warm = Model(shard, backend)
    assert same_bits(warm.logits(TOKENS), expected) and warm.backend.ledger == cold.backend.ledger


def test_a_file_that_changed_is_repacked_even_with_its_old_size_and_time(model):
    write_repacked(read_gguf(model), CPU_PANELS)
    before, status = Model(model, "cpu").logits(TOKENS), model.stat()
    with model.open("r+b") as file:
        file.seek(read_gguf(model).tensors["output.weight"].offset)
        file.write(bytes(26))
    os.utime(model, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = Model(model, "cpu").logits(TOKENS)
    assert not same_bits(after, before)
    write_repacked(read_gguf(model), CPU_PANELS)
    assert len(panel_files()) == 1 and same_bits(Model(model, "cpu").logits(TOKENS), after)


def zero_a_stretch(panels):
    with panels.open("r+b") as file:
        file.write(bytes(1 << 16))


def edit_index(old, new, panels):
    index = panels.with_name("index.json")
    index.write_text(index.read_text().replace(old, new))


@pytest.mark.parametrize(
    "damage",
    [
        lambda panels: os.truncate(panels, 5000),
        lambda panels: panels.unlink(),
        lambda panels: panels.with_name("index.json").write_text("{"),
        zero_a_stretch,
        partial(edit_index, '"offsets"', '"offsetz"'),
        partial(edit_index, ": 0,", ": 4096,"),
    ],
    ids=["cut short", "deleted", "broken index", "zeroed", "lost key", "wrong offset"],
)
def test_a_damaged_entry_is_passed_over_and_written_again(model, damage):
    expected = Model(model, "cpu").logits(TOKENS)
    write_repacked(read_gguf(model), CPU_PANELS)
    damage(*panel_files())
    assert not is_repacked(read_gguf(model), CPU_PANELS)
    assert same_bits(Model(model, "cpu").logits(TOKENS), expected)
    write_repacked(read_gguf(model), CPU_PANELS)
    assert is_repacked(read_gguf(model), CPU_PANELS)


def test_an_entry_is_written_again_while_a_server_has_it_mapped(model):
    write_repacked(read_gguf(model), CPU_PANELS)
    serving = Model(model, "cpu")
    expected = serving.logits(TOKENS)
    panel_files()[0].with_name("index.json").unlink()
    write_repacked(read_gguf(model), CPU_PANELS)
    assert is_repacked(read_gguf(model), CPU_PANELS) and same_bits(serving.logits(TOKENS), expected)


def test_another_layout_or_a_deleted_model_leaves_no_old_copy(model):
    write_repacked(read_gguf(model), replace(CPU_PANELS, version="older"))
    assert not is_repacked(read_gguf(model), CPU_PANELS)
    write_repacked(read_gguf(model), CPU_PANELS)
    assert len(panel_files()) == 1
    model.unlink()
    write_repacked(read_gguf(TRUNK), CPU_PANELS)
    assert len(entries("repacked")) == 1


@pytest.mark.parametrize(
    ("layout", "version", "recorded"),
    [
        (CPU_PANELS, _native.CPU_LAYOUT_VERSION, (1, "bbefa39b0ce493a3")),
        (GPU_PANELS, _native.GPU_LAYOUT_VERSION, (1, "71e31dd4fa969e21")),
    ],
    ids=["cpu", "gpu"],
)
def test_a_layout_that_changes_gets_a_new_version(layout, version, recorded, tmp_path):
    """Or users' caches would be read wrongly. Raise the version, and only then record the new hash here."""
    noise = np.frombuffer(hashlib.shake_128().digest(80 * 2048 * 4), np.uint8)
    (tmp_path / "rows").write_bytes((noise & 0xBF).tobytes())  # so that no half float is NaN
    digest, executor = hashlib.sha256(), _native.Executor(1, "portable")
    for ggml_id in (0, 1, 30, 2, 6, 7, 8, 12, 13, 14, 34, 35, 42, 142, 143):
        tensor = StoredTensor("", (70, 2048), type_by_id(ggml_id), tmp_path / "rows", 0)
        digest.update(layout.repack(executor, tensor, range(70)))
    assert (version, digest.hexdigest()[:16]) == recorded
