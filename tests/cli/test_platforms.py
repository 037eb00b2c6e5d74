"""The command among Windows' ways: its console, its command line, its paths and its hold on open files."""

import json
import shutil
from pathlib import Path

import psutil
import pytest
from support.files import TRUNK
from support.platforms import CTRL_BREAK, CTRL_C, IS_WINDOWS, WINDOW_CLOSED, send_console_event
from support.processes import ggtool, post, server

from ggtool.backends.panels import CPU_PANELS
from ggtool.backends.repack_cache import write_repacked
from ggtool.formats.gguf_read import read_gguf
from ggtool.store.contents import clean_cache, list_cache

SMALL = ("--backend", "cpu", "-t", 1)
ENDLESS = {"prompt": "a", "ignore_eos": True, "stream": True}


def test_arguments_and_messages_are_taken_and_given_as_they_are(tmp_path):
    (tmp_path / "a.gguf").touch()
    for name in ("*.gguf", "~é 模型 %PATH% $PATH"):
        assert name in ggtool("inspect", name, expect=1, cwd=tmp_path).stderr


def test_a_server_runs_from_any_folder_and_outlives_the_cleaning_of_its_cache(tmp_path, monkeypatch):
    (folder := tmp_path / "Zoë's 模型 (new)").mkdir()
    monkeypatch.setenv("GGTOOL_CACHE", str(folder / "cache"))
    write_repacked(read_gguf(model := Path(shutil.copy(TRUNK, folder))), CPU_PANELS)
    body = {"prompt": "a", "n_predict": 4, "temperature": 0, "cache_prompt": False}
    with server("-m", model, *SMALL, cwd=folder) as http:
        before = post(http, "/completion", **body)["content"]
        removed, busy = clean_cache()
        assert (len(removed), len(busy)) == ((0, 1) if IS_WINDOWS else (1, 0))
        assert [entry.source for entry in list_cache()] == busy
        assert post(http, "/completion", **body)["content"] == before
    clean_cache()
    assert not list_cache()


if IS_WINDOWS:

    @pytest.mark.parametrize("event", [CTRL_C, CTRL_BREAK, WINDOW_CLOSED])
    def test_a_console_event_lets_the_server_say_goodbye(event):
        with (
            server("-m", TRUNK, *SMALL, "-c", 65536, "--drain-timeout", 0) as http,
            http.stream("POST", "/completion", json=ENDLESS) as reply,
        ):
            send_console_event(http.process, event)
            assert json.loads(reply.read().splitlines()[-2][6:])["error"]["code"] == 503
            assert http.process.wait() == 0

    def test_a_models_process_that_hears_first_of_a_closed_window_stores_its_prompts(tmp_path, monkeypatch):
        monkeypatch.setenv("GGTOOL_CACHE", str(tmp_path))
        with server("-m", TRUNK, *SMALL, "-c", 4096, "--sleep-idle-seconds", 600, "--cache-disk", "1GiB") as http:
            post(http, "/completion", prompt=[5, 6, 7] * 100, n_predict=1)
            (child,) = psutil.Process(http.process.pid).children()
            send_console_event(child, WINDOW_CLOSED)
            assert child.wait() == 0 and any(tmp_path.rglob("*.point"))
