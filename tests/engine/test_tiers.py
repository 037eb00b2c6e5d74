"""Whole engines, on every fast back end, with the cache in two tiers or the head's in a ring."""

import numpy as np
import pytest
from support.backends import every_fast_backend, target_of
from support.files import DATA
from support.processes import server

from ggtool.backends import check
from ggtool.engine.loading import load_engine
from ggtool.engine.request import Request
from ggtool.engine.settings import EngineSettings, Sampling
from ggtool.formats.gguf_read import read_gguf

PROMPT = np.load(DATA / "bonsai-tiny.npz")["long_tokens"].tolist()


def generate(path, name, prompt, n_tokens, **settings):
    engine = load_engine(
        read_gguf(path), EngineSettings(n_ctx=4096, spec_type="draft-mtp", **settings), target_of(name)
    )
    *tokens, done = engine.generate(Request(prompt, Sampling(temperature=0), n_tokens, n_probs=4))
    return tokens, done.timings


@every_fast_backend
def test_drafts_that_cross_the_tier_boundary_give_the_bits_of_a_flat_cache(name, grafted, monkeypatch):
    monkeypatch.setattr(check, "kernel_errors", lambda backend, coverage: {})  # tested apart
    flat, _ = generate(grafted, name, PROMPT[:254], 12, max_draft=0)
    # The first draft is positions 255 to 258.
    tiered, timings = generate(grafted, name, PROMPT[:254], 12, max_draft=4, kv_vram_cells=256, prefill_rows=100)
    assert tiered == flat and timings.n_accepted > 0


def test_a_draft_window_changes_the_drafts_and_not_the_text(grafted):
    prompt = PROMPT * 3
    whole, windowed, roomy = (
        generate(grafted, "cpu", prompt, 200, max_draft=3, draft_window=window, prefill_rows=rows)
        for window, rows in ((0, 16), (100, 16), (100, 1024))  # the second ring wraps, and the third does not
    )
    assert whole[0] == windowed[0] == roomy[0]
    assert whole[1].n_drafted != windowed[1].n_drafted == roomy[1].n_drafted


@pytest.mark.parametrize("name", ["cpu", "opencl"])
def test_a_server_reports_its_back_end_and_tier(name, grafted):
    target_of(name)
    with server(
        "-m", grafted, "--backend", name, "-c", 4096, "--kv-vram-cells", 256, "--spec-draft-window", 512
    ) as http:
        props = http.get("/props").json()
        assert (props["backend"], props["kv_vram_cells"]) == (name, 256)
        assert http.post("/completion", json={"prompt": "The", "n_predict": 6}).json()["timings"]["draft_n"] > 0
