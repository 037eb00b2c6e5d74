"""A q4_0 cache's recent ring is state, so every way of resuming a sequence must give the bits of a cold run."""

import random

import pytest
from support.backends import BACKENDS
from support.checkpoints import CONFIGS, trunk_weights, write_checkpoint
from support.engines import LONG, engine_for, generate

from ggtool.engine.cache.disk.identity import stamps_of
from ggtool.formats.gguf_read import read_gguf
from ggtool.models import layers
from ggtool.rewrite.quantize.job import quantize

COARSE = {"key_type": "q4_0", "value_type": "q4_0", "n_ctx": 320, "kv_unified": True}
END_OF_TURN = CONFIGS["qwen3"]["eos_token_id"]


def text(seed, length):
    return random.Random(seed).choices(range(32, 127), k=length)


PROMPT = [*text(0, 199), END_OF_TURN, *text(1, 70)]
EDITED = [*PROMPT[:204], *text(2, 3)]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A model with no recurrent layer, whose ring is the only thing that cannot be cut back."""
    folder = tmp_path_factory.mktemp("plain")
    config = CONFIGS["qwen3"] | {"head_dim": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
    write_checkpoint(folder / "source", config, trunk_weights(config))
    quantize(str(folder / "source"), "F16", folder / "plain.gguf")
    return folder / "plain.gguf"


@pytest.fixture(autouse=True)
def own_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GGTOOL_CACHE", str(tmp_path / "cache"))


def on_disk(path, **settings):
    engine = engine_for(path, **COARSE | settings)
    engine.cache_on_disk(1 << 30, stamps_of(read_gguf(path)))
    return engine


def reply(engine, prompt, **options):
    tokens, done = generate(engine, prompt, max_tokens=2, **options)
    return tokens, done.timings.n_cached


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_hit_an_edit_a_restored_slot_and_a_restart_change_no_bit(backend, plain, tmp_path):
    """A ring has 256 cells under chunks of 32, and more by default. A GPU holds one of these engines at a time."""
    cold = engine_for(plain, backend=backend, **COARSE)
    edited, whole = (reply(cold, prompt, cache_prompt=False)[0] for prompt in (EDITED, PROMPT))

    first = on_disk(plain, backend=backend, prefill_rows=32, n_slots=2, kv_vram_cells=2 * 48)
    assert reply(first, PROMPT, slot=0) == (whole, 0)
    first.save_slot(0, tmp_path / "slot")
    assert reply(first, PROMPT, slot=1) == (whole, 269)
    assert reply(first, EDITED, slot=0) == (edited, 200)

    restored = engine_for(plain, backend=backend, **COARSE)
    restored.restore_slot(0, tmp_path / "slot")
    assert reply(restored, PROMPT) == (whole, 269)
    assert reply(on_disk(plain, backend=backend), PROMPT) == (whole, 269)


def test_a_checkpoint_brings_back_a_ring_that_has_since_wrapped(plain):
    engine = engine_for(plain, **COARSE | {"n_ctx": 600, "prefill_rows": 32})
    reply(engine, [*PROMPT, *text(3, 300)])
    assert reply(engine, EDITED) == (reply(engine_for(plain, **COARSE), EDITED)[0], 200)


def test_drafts_across_the_edge_change_no_bit_and_only_the_trunk_has_a_ring(grafted):
    drafting, undrafted = (engine_for(grafted, **COARSE, spec_type=kind) for kind in ("draft-mtp", "none"))
    (tokens, done), (expected, _) = (generate(each, LONG[:180], max_tokens=90) for each in (drafting, undrafted))
    assert tokens == expected and 0 < done.timings.n_accepted < done.timings.n_drafted
    assert drafting.trunk.memory.recent_rings and not drafting.models.head.memory.recent_rings


def test_what_was_stored_without_a_ring_is_read_again_from_its_tokens(plain, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(layers, "recent_ring", lambda *_: None)  # as in version 0.1.0
        before = on_disk(plain)
        stale, _ = reply(before, PROMPT)
        before.save_slot(0, tmp_path / "slot")
    expected, n_from_disk = reply(on_disk(plain), PROMPT)
    assert expected != stale and n_from_disk == 0

    restored = engine_for(plain, **COARSE)
    assert restored.restore_slot(0, tmp_path / "slot")[0] == 271 and not restored.is_idle
    assert reply(restored, PROMPT)[0] == expected
