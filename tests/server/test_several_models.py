"""`--models-dir`."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest
from support.chats import user
from support.files import ENCODER, TRUNK
from support.platforms import ask_to_stop
from support.processes import events, model_processes, post, server, wait_until
from support.scripted import threaded_server

from ggtool.errors import GgtoolError
from ggtool.recipe.schema import Settings
from ggtool.server.errors import StatusError
from ggtool.server.pool.folder import Folder

FLAGS = ("--backend", "cpu", "-t", 1, "--temp", 0, "--spec-type", "none")
ENDLESS = {"prompt": "a", "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each model writes only the letter that is its name."""
    folder = tmp_path_factory.mktemp("models")
    shutil.copy(TRUNK, folder / "a.gguf")
    (folder / "a.toml").write_text('logit_bias = "97+200"\ntemp = 1.5\nctx_size = 32768', "utf-8")
    (folder / "b.toml").write_text('logit_bias = "98+200"\nmodel = "a.gguf"\nctx_size = 32768', "utf-8")
    (folder / "broken.toml").write_text("ctx_sise = 1", "utf-8")
    return folder


@pytest.fixture(scope="module")
def http(folder):
    with server("--models-dir", folder, "--models-max", 1, "--metrics", *FLAGS) as client:
        yield client


def states(http):
    return {entry["id"]: entry["status"]["value"] for entry in http.get("/v1/models").json()["data"]}


def begun(stack, http, path, **body):
    lines = stack.enter_context(http.stream("POST", path, json=body)).iter_lines()
    next(line for line in lines if line.startswith("data: "))
    return lines


def test_a_folder_names_its_models(tmp_path):
    (tmp_path / "one").mkdir(), (tmp_path / "two").mkdir(), (tmp_path / "none").mkdir()
    names = ["é 1.5.GGUF", "s-00001-of-00002.gguf", "s-00002-of-00002.gguf", "r.toml", "one/x.gguf", "two/x.gguf"]
    for name in [*names, "two/y.gguf", "one/mmproj-f16.gguf", "mtp-x.gguf", "._a.gguf", "notes.txt"]:
        (tmp_path / name).touch()
    folder = Folder(Settings(models_dir=str(tmp_path)), flags={})
    assert [model.name for model in folder.models()] == ["one", "r", "s", "two/x", "two/y", "é 1.5"]
    assert folder.find("s").read_launch().settings.model == str(tmp_path / "s-00001-of-00002.gguf")
    with pytest.raises(GgtoolError, match=r"no r\.gguf"):
        folder.find("r").read_launch()
    (tmp_path / "r.toml").rename(tmp_path / "new.toml")
    with pytest.raises(StatusError, match="'r'; the models are new, one, s,") as refusal:
        folder.find("r")
    assert refusal.value.status == 404
    with pytest.raises(GgtoolError, match=r"--models-dir .*absent"):
        Folder(Settings(models_dir=str(tmp_path / "absent")), flags={}).models()


def test_an_encoder_is_no_model_and_serves_those_of_its_subfolder(tmp_path):
    (tmp_path / "seeing").mkdir()
    for name, source in {"eyes": ENCODER, "plain": TRUNK, "seeing/eyes": ENCODER, "seeing/m": TRUNK}.items():
        shutil.copy(source, tmp_path / f"{name}.gguf")

    def encoders(**flags):
        models = Folder(Settings(models_dir=str(tmp_path), vision=False), flags).models()
        return {model.name: model.read_launch().settings.mmproj for model in models}

    assert encoders() == {"plain": None, "seeing": str(tmp_path / "seeing/eyes.gguf")}
    assert encoders(vision=False) == {"plain": None, "seeing": None}


def test_the_listing_says_which_models_read_images_before_any_has_loaded(tmp_path):
    (tmp_path / "seeing").mkdir()
    for name, source in {"plain": TRUNK, "seeing/mmproj": ENCODER, "seeing/m": TRUNK}.items():
        shutil.copy(source, tmp_path / f"{name}.gguf")
    (tmp_path / "recipe.toml").write_text("model = 'plain.gguf'\nvision = true", "utf-8")
    with threaded_server(Settings(models_dir=str(tmp_path))) as http:
        entries = http.get("/v1/models").json()["data"]
    assert [(each["id"], each["source"], each["architecture"]["input_modalities"]) for each in entries] == [
        ("plain", "models_dir", ["text"]),
        ("recipe", "preset", ["text", "image"]),
        ("seeing", "models_dir", ["text", "image"]),
    ]


def test_a_stream_tells_of_new_models_loads_and_failures_and_ends_with_the_server(tmp_path, monkeypatch):
    monkeypatch.setattr("ggtool.server.http.model_events.SCAN_SECONDS", 0)
    (tmp_path / "empty.gguf").touch()
    with threaded_server(Settings(models_dir=str(tmp_path))) as http, http.stream("GET", "/models/sse") as response:
        changes = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))
        (tmp_path / "new.toml").touch()
        assert next(changes) == {"model": "*", "event": "models_reload"}
        post(http, "/models/load", model="empty")
        assert next(changes) == {"model": "empty", "event": "model_status", "data": {"status": "loading"}}
        assert next(changes)["data"] == {"status": "unloaded", "exit_code": 1}
        http.router.pool.stopping.set()
        assert not list(changes)


def test_a_flag_beats_a_models_recipe_which_cannot_change_the_port(tmp_path, caplog):
    (tmp_path / "m.toml").write_text("model = 'x'\nparallel = 4\nseed = 4\nn_gpu_layers = 0\napi_key = 'k'", "utf-8")
    servers = Settings(
        api_key=["own"], models_dir=str(tmp_path), parallel=1, seed=1, top_k=1, alias="z", head="of-another.gguf"
    )
    found = Folder(servers, flags={"parallel": 1}).find("m").read_launch().settings
    assert (found.parallel, found.seed, found.top_k, found.backend, found.alias) == (1, 4, 1, "cpu", "m")
    assert found.api_key == ["own"] and found.head is None and "api_key" in caplog.text


def test_nothing_is_loaded_to_list_or_to_refuse(http, claude):
    assert http.get("/props").json()["role"] == "router" and http.get("/health").status_code == 200
    assert "llamacpp:tokens_predicted_total 0.0" in http.get("/metrics?model=a").text
    assert [model.id for model in claude.models.list()] == ["a", "b", "broken"]
    unknown = http.post("/v1/messages", json={"model": "c"})
    assert (unknown.status_code, unknown.json()["type"]) == (404, "error") and "a, b, broken" in unknown.text
    refused = {
        "names none": http.post("/completion", json={"prompt": "a"}),
        "model: Input": http.post("/completion", json={"model": 1}),
        "Invalid JSON": http.post("/completion", content="{"),
        "is not loaded": http.post("/completion?autoload=false", json={"model": "a"}),
        "not loaded": http.get("/props?model=a&autoload=false"),
        "not running": http.post("/models/unload", json={"model": "a"}),
    }
    assert [words for words, reply in refused.items() if reply.status_code != 400 or words not in reply.text] == []
    assert http.post("/completion", json={"model": "a"}, headers={"host": "other.example"}).status_code == 403
    broken = http.post("/completion", json={"model": "broken"})
    assert broken.status_code == 503 and "did you mean 'ctx_size'" in broken.text
    assert set(states(http).values()) == {"unloaded"} and not psutil.Process(http.process.pid).children()


def test_clients_get_their_own_models_reply_and_none_is_cut_to_make_room(http):
    def ask(name, is_stream):
        response = http.post("/completion", json={"model": name, "prompt": "x", "n_predict": 4, "stream": is_stream})
        parts = events(response) if is_stream else [response.json()]
        return parts[-1]["model"], "".join(part["content"] for part in parts)

    assert post(http, "/models/load", model="a") == {"success": True} and states(http)["a"] == "loading"
    assert http.get("/props?model=a").json()["default_generation_settings"]["params"]["temperature"] == 0
    assert [ask("a", is_stream) for is_stream in (False, True)] == [("a", "aaaa")] * 2
    with ThreadPoolExecutor(2) as pool:
        with ExitStack() as stack:
            lines = begun(stack, http, "/completion", model="a", **ENDLESS)
            replies = pool.map(ask, "bb", (False, True))
            wait_until(lambda: "llamacpp:requests_deferred 2.0" in http.get("/metrics?model=b").text)
            assert http.get("/slots?model=a").json()[0]["is_processing"]
            assert '"content":"a"' in next(filter(None, lines))
        assert list(replies) == [("b", "bbbb")] * 2
    assert states(http) == {"a": "unloaded", "b": "loaded", "broken": "unloaded"}
    assert any(line.startswith("b: a.gguf on ") for line in http.log)


def test_a_crash_ends_each_stream_in_its_own_shape_and_costs_nothing_else(http, sdk):
    with ExitStack() as stack:
        chat = {"model": "b", "messages": [user("a")], "max_tokens": 30_000, "ignore_eos": True, "stream": True}
        lines = begun(stack, http, "/v1/messages", **chat)
        queued = stack.enter_context(sdk.responses.create(model="b", input="a", stream=True))
        before = http.get("/metrics?model=b").text
        model_processes(http.process)[0].kill()
        assert [line[:34] for line in lines if line][-2:] == ["event: error", 'data: {"type":"error","error":{"co']
        *_, last = queued
        assert last.type == "response.failed" and "the model failed: its process ended" in last.response.error.message
    totals = [line for line in before.splitlines() if line.startswith("llamacpp:") and "_total " in line]
    assert totals and set(totals) <= set(http.get("/metrics?model=b").text.splitlines())
    assert http.get("/v1/models/b").json()["status"]["failed"] and http.get("/health").status_code == 200


def test_a_crash_answers_its_requests_with_500(http):
    """`ggtool batch` gives up on a line after three 500s. With a 503, a line that crashes the model would block it."""
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(http.post, "/completion", json=ENDLESS | {"model": "b", "stream": False})
        wait_until(lambda: "llamacpp:requests_processing 1.0" in http.get("/metrics?model=b").text)
        model_processes(http.process)[0].kill()
        response = reply.result()
    assert response.status_code == 500
    assert response.json()["error"]["message"].startswith("the model failed: its process ended")


def test_a_drain_serves_a_request_that_waits_for_its_model(http):
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(post, http, "/completion", model="b", prompt="x", n_predict=3)
        wait_until(lambda: states(http)["b"] != "unloaded")
        children = psutil.Process(http.process.pid).children()
        ask_to_stop(http.process)
        assert reply.result()["content"] == "bbb"
    assert http.process.wait() == 0 and children and not any(child.is_running() for child in children)
