"""`GET /ps`, unloading a server's only model, and the record of who holds the memory."""

import os
from dataclasses import replace
from unittest import mock

import pytest
from support.files import TRUNK
from support.processes import post, wait_until
from support.scripted import ThreadChild, threaded_server

from ggtool.engine.build.plan import DoesNotFitError
from ggtool.recipe.schema import Settings
from ggtool.resolve.devices import plan_on, planning_target, warn_if_card_is_held
from ggtool.resolve.files import find_files
from ggtool.server.pool import process
from ggtool.store import holders

SETTINGS = Settings(str(TRUNK), backend="cpu", threads=1, spec_type="none", temp=0, ctx_size=65536, parallel=2)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GGTOOL_CACHE", str(tmp_path))


def refusal(settings):
    with pytest.raises(DoesNotFitError) as caught:
        plan_on(planning_target(settings), find_files(settings))
    return str(caught.value)


def test_the_only_model_is_unloaded_until_the_next_request():
    too_large = replace(SETTINGS, ram_free=1 << 20)
    with threaded_server(SETTINGS) as http, mock.patch.object(process, "Child", ThreadChild):
        reply = post(http, "/completion", prompt="abc", n_predict=3)["content"]
        assert f"holds memory for {TRUNK.name}" in refusal(too_large)
        assert f"`ggtool unload --url {http.base_url}`" in refusal(too_large)

        with http.stream("POST", "/completion", json={"prompt": "a", "ignore_eos": True, "stream": True}) as endless:
            wait_until(lambda: http.get("/ps").json()["models"][0]["busy_slots"])
            (loaded,) = http.get("/ps").json()["models"]
            assert post(http, "/models/unload?force=1") == {"success": True}
            assert "the model has been unloaded" in endless.read().decode().splitlines()[-2]
        sizes = {"model": TRUNK.name, "backend": "cpu", "vram_bytes": 0, "n_ctx": 32768, "total_slots": 2, "waiting": 0}
        assert loaded.pop("ram_bytes") > 1 << 20 and loaded == sizes | {"status": "loaded", "busy_slots": 1}
        assert post(http, "/models/unload") == {"success": True}
        assert http.get("/ps").json() == {"models": [sizes | {"status": "sleeping", "ram_bytes": 0, "busy_slots": 0}]}
        assert "server" not in refusal(too_large)

        assert post(http, "/completion", prompt="abc", n_predict=3)["content"] == reply
    assert not holders.notice(only_vram=False)


def test_only_a_running_server_with_vram_is_said_to_hold_the_card(caplog):
    small_card = replace(SETTINGS, backend="cuda", vram_free=1 << 20)
    holders.record("http://127.0.0.1:1", ["on the CPU"], 0)
    assert "server" not in refusal(small_card)

    holders.record("http://127.0.0.1:2/llm", ["big"], 11 << 30)
    said = f"a ggtool server (process {os.getpid()}) holds 11.00 GiB of the card for big"
    assert refusal(small_card).startswith(said) and "`--url http://127.0.0.1:2/llm`" in refusal(small_card)
    warn_if_card_is_held(SETTINGS)
    assert not caplog.text
    warn_if_card_is_held(Settings())
    assert said in caplog.text

    with mock.patch("psutil.Process.create_time", return_value=0):  # another process has the id now
        assert "server" not in refusal(small_card)
