"""A prompt cache that an earlier release wrote to disk is still used."""

import zipfile
from types import SimpleNamespace

from support.engines import LONG, engine_for, generate
from support.files import DATA

from ggtool.engine.cache.disk import identity

MODEL = DATA / "qwen35-tiny-mtp.gguf"


def test_version_1_opens_whole(tmp_path, monkeypatch):
    """What belongs to one machine had these stand-ins when the files were written."""
    monkeypatch.setattr(identity, "stamps_of", lambda *_: {MODEL: (0, 0, 0)})
    monkeypatch.setattr(identity, "np", SimpleNamespace(__version__="any"))
    monkeypatch.setattr(identity, "platform", SimpleNamespace(machine=lambda: "any"))
    monkeypatch.setenv("GGTOOL_CACHE", str(tmp_path))
    with zipfile.ZipFile(DATA / "prompts-v1.zip") as archive:
        archive.extractall(tmp_path)

    warm, cold = (engine_for(MODEL, key_type="q8_0", value_type="q8_0") for _ in range(2))
    warm.cache_on_disk(1 << 30, identity.stamps_of())
    (tokens, done), (expected, cold_done) = (generate(engine, LONG[:260], max_tokens=12) for engine in (warm, cold))
    assert tokens == expected and done.timings.n_cached == 256
    assert done.timings.n_accepted == cold_done.timings.n_accepted
