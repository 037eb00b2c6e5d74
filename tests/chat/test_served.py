"""`chat`, `run`, `ps` and `unload` as clients of a server."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import closing
from unittest import mock

import pytest
from support.chats import user
from support.files import ENCODER, IMAGES, TRUNK
from support.processes import wait_until
from support.scripted import ThreadChild, threaded_server

from ggtool.chat.model import CHAT
from ggtool.chat.request_fields import REQUEST_KEYS, request_fields, with_defaults
from ggtool.chat.served_model import ServedModel
from ggtool.chat.server_link import ServerLink
from ggtool.errors import GgtoolError
from ggtool.recipe.schema import Settings
from ggtool.server.apis.openai.chat import ChatCompletionBody
from ggtool.server.pool import process

SAMPLED = ["--temp", 1.5, "--top-k", 0, "--seed", 7, "-n", 20, "-l", "97+2", "-l", "98-inf", "--repeat-penalty", 1.2]
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


def reply_of(printed):
    return {key: value for key, value in json.loads(printed).items() if key != "timings"}


@pytest.mark.parametrize(
    "flags",
    [
        [*SAMPLED, "--reasoning-budget", 3, "--system", "Be brief."],
        ["--seed", 1, "--reasoning", "off", "--image", IMAGES["exact"]],
    ],
)
def test_chat_gives_the_same_reply_from_a_server_as_from_a_file(http, command, flags):
    arguments = ["-p", "Hello", "--json", *flags]
    served = reply_of(command("chat", *http.flags, *arguments))
    assert served == reply_of(command("chat", *http.local_chat_flags, "--mmproj", ENCODER, *arguments))
    assert served["content"] and bool(served["reasoning_content"]) == ("off" not in flags)


def test_run_gives_the_same_text_and_stops_at_a_stop_string(http, command):
    arguments = ["-p", "The river", *SAMPLED]
    whole = reply_of(command("run", *http.flags, *arguments, "--json"))
    assert whole == reply_of(command("run", *http.local_flags, *arguments, "--json"))
    assert (len(whole["tokens"]), whole["stop_type"], whole["seed"]) == (20, "limit", 7)
    stop = next(char for char in whole["content"][3:] if char.isalnum())
    for where in (http.flags, http.local_flags):
        assert command("run", *where, *arguments, "--stop", stop) == whole["content"].partition(stop)[0] + "\n"


def test_a_schema_shapes_the_reply_here_and_on_a_server(http, command, tmp_path):
    (path := tmp_path / "schema.json").write_text(json.dumps(SCHEMA), "utf-8-sig")
    arguments = ["-p", "Well?", "-jf", path, "-n", 200]
    local = command("chat", *http.local_chat_flags, *arguments, "--reasoning", "off")
    assert json.loads(local) in ({"ok": True}, {"ok": False})
    assert command("chat", *http.flags, *arguments, "--reasoning", "off") == local
    assert json.loads(command("run", *http.flags, *arguments)).keys() == {"ok"}


def test_only_the_settings_that_were_given_are_sent_and_each_is_a_field_of_the_server():
    assert request_fields(Settings(), ()) == {}
    assert request_fields(Settings(), ["ignore_eos", "reasoning"]) == {"ignore_eos": False}
    lists = {"logit_bias": ["1+1"], "dry_sequence_breaker": ["none"], "chat_template_kwargs": {}, "reasoning": "on"}
    assert request_fields(Settings(**lists), REQUEST_KEYS).keys() <= ChatCompletionBody.model_fields.keys()


def test_a_request_wins_over_the_flags_as_it_does_over_a_servers_settings():
    defaults = {"seed": 1, "top_k": 2, "json_schema": {}, "chat_template_kwargs": {"a": 1, "b": 1}}
    own = {"seed": None, "top_k": 3, "response_format": {"type": "text"}, "chat_template_kwargs": {"b": 2}}
    assert with_defaults(own, defaults) == own | {"seed": 1, "chat_template_kwargs": {"a": 1, "b": 2}}


def test_flags_for_loading_are_refused_with_a_server_and_variables_for_it_are_not(http, command, monkeypatch):
    problem = command("chat", *http.flags, "-c", 99, "--recipe", "auto", "-np", 2, "--temp", 1, expect=2)
    assert all(flag in problem for flag in ("--ctx-size", "--recipe", "--parallel")) and "--temp" not in problem
    assert "goes with --url" in command("run", TRUNK, "-p", "a", "--api-key", "k", expect=2)
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "99")
    monkeypatch.setenv("LLAMA_ARG_MODEL", "other.gguf")
    assert command("run", *http.flags, "-p", "a")


def test_the_variable_gives_way_to_a_model_that_can_be_loaded(http, command, monkeypatch, caplog):
    monkeypatch.setenv("GGTOOL_URL", f"{http.base_url.host}:{http.base_url.port}/v1/")
    monkeypatch.setenv("GGTOOL_API_KEY", http.key + "\n")
    assert command("run", "-p", "a")
    with pytest.raises(GgtoolError, match=f"has no model 'other'; it has {TRUNK.name}"):
        command("run", "other", "-p", "a")
    with pytest.raises(GgtoolError, match=r"absent\.gguf: no such file"):
        command("run", "absent.gguf", "-p", "a", "--backend", "cpu")
    assert "GGTOOL_URL is not used, since absent.gguf is named" in caplog.text


def test_the_key_goes_only_to_the_server(http, command, proxy, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, proxy.url)
    monkeypatch.delenv("NO_PROXY", raising=False), monkeypatch.delenv("no_proxy", raising=False)
    assert command("run", *http.flags, "-p", "a") and not proxy.paths
    proxy.faults.append(307)
    for flags, problem in (
        (["--url", proxy.url, "--api-key", "hush"], "redirects are not followed"),
        (["--url", http.base_url, "--api-key", "hush"], "the API key is missing or wrong"),
        (["--url", http.base_url, "--api-key", "hush\nhush"], "has a line break"),
        (["--url", f"http://me:hush@{http.base_url.host}:{http.base_url.port}"], "with no password"),
    ):
        with pytest.raises(GgtoolError, match=problem) as caught:
            command("chat", *flags, "-p", "a")
        assert "hush" not in str(caught.value)
    assert "/elsewhere" not in proxy.paths


def test_a_server_that_is_absent_or_breaks_off_is_an_error(command, proxy):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(GgtoolError, match=r"no answer from http://127\.0\.0\.1:\d+"):
            command("ps", "--url", f"127.0.0.1:{unused.getsockname()[1]}")
    proxy.faults.append(b'HTTP/1.0 200 OK\r\n\r\ndata: {"choices": [{"delta": {"content": "Half"}}]}\n\n')
    with pytest.raises(GgtoolError, match="the reply broke off"):
        command("chat", "--url", proxy.url, "-p", "a")


def test_a_reply_that_is_closed_frees_its_slot_and_ps_shows_that(http, command):
    model = ServedModel(ServerLink(str(http.base_url), http.key), None, {})
    step, engine = mock.Mock(), http.host._model.engine
    with mock.patch.object(engine, "_work", step), closing(model.stream(CHAT, {"messages": [user("a")]})) as chunks:
        assert not any(chunk.get("stop_type") for chunk in (next(chunks), next(chunks)))
        wait_until(lambda: engine.status().n_waiting)
        headings, row = command("ps", *http.flags).splitlines()
        chunks.close()
        wait_until(lambda: not engine.status().n_waiting)
    assert headings.split()[:2] == ["MODEL", "STATUS"]
    assert row.split()[:4] + row.split()[6:] == [TRUNK.name, "loaded", "cpu", "-", "2,048", "0", "of", "4", "1"]


def test_a_client_imports_nothing_heavy(http):
    arguments = [sys.executable, "-X", "importtime", "-m", "ggtool", "chat", "--url", str(http.base_url), "-p", "-"]
    env = os.environ | {"GGTOOL_API_KEY": http.key}
    result = subprocess.run(arguments, input="hi", capture_output=True, encoding="utf-8", env=env, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported and not imported & {"numpy", "numba", "tokenizers", "jinja2", "rich", "starlette"}


def test_a_folders_models_are_named_listed_and_unloaded(command, tmp_path):
    shutil.copy(TRUNK, tmp_path / "a.gguf"), shutil.copy(TRUNK, tmp_path / "b.gguf")
    settings = Settings(models_dir=str(tmp_path), backend="cpu", threads=1, spec_type="none", ctx_size=256)
    with threaded_server(settings) as http, mock.patch.object(process, "Child", ThreadChild):
        url = ["--url", http.base_url]
        with pytest.raises(GgtoolError, match="needs a MODEL; it has a, b"):
            command("run", *url, "-p", "a")
        assert command("ps", *url) == ""
        command("run", "b", *url, "-p", "a", "-n", 1)
        command("run", *url, "-p", "a", "-n", 1)  # the one that is in use
        assert [model["model"] for model in json.loads(command("ps", *url, "--json"))["models"]] == ["b"]
        with pytest.raises(GgtoolError, match="has no model 'c'"):
            command("unload", "c", *url)
        assert json.loads(command("unload", "a", *url, "--json")) == {"unloaded": []}
        assert json.loads(command("unload", *url, "--json")) == {"unloaded": ["b"]}
        assert json.loads(command("ps", *url, "--json")) == {"models": []}
