"""Saved slots."""

import json
import zipfile

import numpy as np
import pytest
from support.engines import DFLASH2, LONG, SHORT, engine_for, generate, ids
from support.files import DATA, TRUNK, float_tensor, rewrite

from ggtool.errors import RequestError
from ggtool.formats.metadata import f32


@pytest.fixture(scope="module")
def saved(grafted, tmp_path_factory):
    """The file, a prompt that continues it, and what the engine that saved it replies."""
    engine, path = engine_for(grafted, max_draft=4), tmp_path_factory.mktemp("slots") / "slot"
    reply, _ = generate(engine, LONG, max_tokens=20)
    assert engine.save_slot(0, path) == (len(LONG) + 19, path.stat().st_size)
    assert json.loads(zipfile.ZipFile(path).read("slot.json"))["version"] == 2
    prompt = [*LONG, *ids(reply), 32]
    return path, prompt, generate(engine, prompt)


def test_a_new_engine_goes_on_with_the_same_text_and_drafts(grafted, saved):
    path, prompt, (expected, before) = saved
    engine = engine_for(grafted, max_draft=4, n_slots=2, n_ctx=2048, kv_vram_cells=200)
    generate(engine, SHORT, slot=1)
    assert engine.restore_slot(1, path) == (len(prompt) - 2, path.stat().st_size)
    tokens, done = generate(engine, prompt)
    assert (tokens, done.slot, done.timings.n_prompt, done.timings.n_accepted) == (
        expected,
        1,
        2,
        before.timings.n_accepted,
    )
    assert generate(engine, LONG)[1].timings.n_prompt <= 16
    assert engine.erase_slot(1) == (len(LONG) + 47, None)
    assert generate(engine, LONG)[1].timings.n_cached == 0


@pytest.mark.parametrize(
    "settings",
    [{}, {"key_type": "q8_0"}, {"draft": DFLASH2, "spec_type": "draft-dflash"}, {"draft": TRUNK, "spec_type": "auto"}],
)
def test_other_settings_get_the_text_of_their_own_cold_run(saved, settings):
    path, prompt, _ = saved
    engine = engine_for(TRUNK, **settings)
    engine.restore_slot(0, path)
    tokens, done = generate(engine, prompt)
    assert (tokens, done.timings.n_prompt) == (generate(engine_for(TRUNK, **settings), prompt)[0], 2)
    assert (done.timings.n_drafted > 0) == ("draft" in settings)


def test_version_1_opens_whole(grafted):
    """If this fails after a change to a cache's layout or arithmetic, raise LAYOUT_VERSION."""
    engine = engine_for(grafted)
    assert engine.restore_slot(0, DATA / "slot-v1.zip")[0] == 14
    prompt = [*json.loads(zipfile.ZipFile(DATA / "slot-v1.zip").read("slot.json"))["tokens"], 32]
    tokens, done = generate(engine, prompt)
    assert tokens == generate(engine_for(TRUNK), prompt)[0]  # to the bit, on every system
    assert done.timings.n_cached == 14


def repacked(source, path, header=None, entries=None, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w", compression) as new:
        contents = {name: old.read(name) for name in old.namelist()}
        contents["slot.json"] = json.dumps(json.loads(contents["slot.json"]) | (header or {}))
        for name, data in (contents | (entries or {})).items():
            if data is not None:
                new.writestr(name, data)


def flipped(source, path):
    data = bytearray(source.read_bytes())
    data[-9000] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda source, path: None, "No such file"),
        (lambda source, path: path.write_bytes(b"ggsq" * 99), "not a saved slot"),
        (lambda source, path: path.write_bytes(source.read_bytes()[:-100]), "not a saved slot"),
        (flipped, "checksum of page-1 is wrong"),
        (lambda *paths: repacked(*paths, {"version": 3}), "version is 3"),
        (lambda *paths: repacked(*paths, {"tokens": [-1]}), "not a saved slot"),
        (lambda *paths: repacked(*paths, {"tokens": [512]}), "another model"),
        (lambda *paths: repacked(*paths, {"tokens": [1] * 512}), "512 tokens do not fit a context of 512"),
        (lambda *paths: repacked(*paths, {"tokens": [1] * 318}), "checkpoints do not match"),
        (lambda *paths: repacked(*paths, entries={"page-1": b"short"}), "wrong size"),
        (lambda *paths: repacked(*paths, entries={"page-1": None}), "is damaged"),
        (lambda *paths: repacked(*paths, compression=zipfile.ZIP_DEFLATED), "compressed"),
    ],
)
def test_a_bad_file_is_refused_and_the_slot_keeps_what_it_had(grafted, saved, tmp_path, make, message):
    engine = engine_for(grafted, max_draft=4, n_ctx=512)
    expected, _ = generate(engine, SHORT, max_tokens=4)
    make(saved[0], tmp_path / "bad")
    with pytest.raises(RequestError, match=message):
        engine.restore_slot(0, tmp_path / "bad")
    tokens, done = generate(engine, SHORT, max_tokens=4)
    assert tokens == expected and done.timings.n_cached > 16


def test_a_slot_belongs_to_its_model(saved, tmp_path):
    other = rewrite(TRUNK, tmp_path / "other.gguf", tensors={"blk.2.attn_norm.weight": float_tensor("", np.ones(256))})
    with pytest.raises(RequestError, match=r"saved from another model than other\.gguf"):
        engine_for(other).restore_slot(0, saved[0])


def test_a_slot_carries_the_identity_of_the_model_that_was_loaded(tmp_path):
    path = rewrite(TRUNK, tmp_path / "model.gguf")
    engine = engine_for(path)
    generate(engine, SHORT, max_tokens=1)
    rewrite(TRUNK, tmp_path / "new.gguf", tensors={"output_norm.weight": float_tensor("", np.ones(256))}).replace(path)
    engine.save_slot(0, tmp_path / "slot")
    with pytest.raises(RequestError, match="another model"):
        engine_for(path).restore_slot(0, tmp_path / "slot")

    retuned = rewrite(TRUNK, tmp_path / "new.gguf", {"qwen35.rope.freq_base": f32(50)})
    (engine := engine_for(retuned)).restore_slot(0, tmp_path / "slot")
    assert (
        generate(engine, [*SHORT, 32], max_tokens=2)[0] == generate(engine_for(retuned), [*SHORT, 32], max_tokens=2)[0]
    )
