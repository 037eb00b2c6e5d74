"""Slots that a GPU saved."""

import pytest
from support.backends import GPUS
from support.engines import SHORT, engine_for, generate, ids
from support.files import TRUNK

from ggtool.backends.base import Backend
from ggtool.backends.gpu.backend import GpuBackend


@pytest.mark.parametrize("backend", GPUS)
def test_one_from_before_the_arithmetic_changed_is_read_again_from_its_tokens(backend, tmp_path, monkeypatch):
    def engine():
        return engine_for(TRUNK, backend=backend, n_ctx=64)

    saver = engine()
    prompt = [*SHORT[:4], *ids(generate(saver, SHORT[:4], max_tokens=1)[0]), 32]
    saver.save_slot(0, tmp_path / "now")
    with monkeypatch.context() as patch:
        patch.setattr(GpuBackend, "layout_name", Backend.layout_name)  # as version 0.1.0 names it
        saver = engine()
        generate(saver, SHORT[:4], max_tokens=1)
        saver.save_slot(0, tmp_path / "before")
    expected = generate(saver, prompt, max_tokens=2)[0]

    for name, has_state in (("now", True), ("before", False)):
        restored = engine()
        assert restored.restore_slot(0, tmp_path / name)[0] == 4
        assert restored.is_idle == has_state
        tokens, done = generate(restored, prompt, max_tokens=2)
        assert (tokens, done.timings.n_cached) == (expected, 4)
