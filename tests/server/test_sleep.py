"""A server that sleeps: its own process, and a child for as long as the model is awake."""

import shutil
import subprocess

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.chats import user
from support.files import TRUNK
from support.platforms import IS_WINDOWS
from support.processes import (
    client_for,
    events,
    ggtool,
    model_processes,
    post,
    server,
    start,
    status_for_a_claim,
    wait_until,
)
from support.scripted import scripted_server

from ggtool.errors import GgtoolError

N_CTX = 65536  # so that a reply without a limit outlasts its test
FLAGS = ("--backend", "cpu", "-t", 1, "--temp", 0, "--spec-type", "none", "-c", N_CTX, "--sleep-idle-seconds", 0.3)
KEY = "a-secret-key"


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sleep")
    path = shutil.copy(TRUNK, folder / "m.gguf")
    guards = ("--api-key", KEY, "--api-prefix", "/llm", "--cors-origins", "https://mine.example")
    with server("-m", path, *FLAGS, *guards, "--metrics", "--sse-ping-interval", 0.01) as client:
        client.base_url, client.headers["x-api-key"], client.path = client.base_url.join("/llm/"), KEY, path
        yield client


def fall_asleep(http):
    wait_until(lambda: http.get("/props").json()["is_sleeping"])


def counters(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return {sample.name: sample.value for family in families if family.type == "counter" for sample in family.samples}


def test_it_sleeps_through_status_routes_and_refusals_and_wakes_as_it_was(http):
    reply = post(http, "/completion", prompt="abc", n_predict=5, ignore_eos=True)
    awake = counters(http), http.get("/props").json() | {"is_sleeping": True}
    assert awake[0]["llamacpp:tokens_predicted_total"] == 5
    fall_asleep(http)  # which polls all the while
    assert (counters(http), http.get("/props").json()) == awake
    assert http.get("/health").json() == {"status": "ok"}
    assert [slot["n_positions"] for slot in http.get("/slots").json()] == [0]
    assert "<title>" in http.get("/").text
    (entry,) = http.get("/v1/models").json()["data"]
    assert (entry["id"], entry["status"], entry["meta"]["n_ctx"]) == ("m.gguf", {"value": "sleeping"}, N_CTX)
    refused = [
        http.post("/completion", json={"prompt": "a"}, headers={"x-api-key": "wrong"}),
        http.post("/completion", json={"prompt": "a"}, headers={"origin": "https://other.example"}),
        http.post(http.base_url.join("/completion"), json={"prompt": "a"}),
    ]
    assert [response.status_code for response in refused] == [401, 403, 404]
    assert status_for_a_claim(http, "/completion", 1 << 31) == 413
    assert not psutil.Process(http.process.pid).children()

    stream = http.post("/completion", json={"prompt": "abc", "n_predict": 5, "ignore_eos": True, "stream": True})
    assert stream.text.startswith(": keep-alive\n\n")
    assert "".join(event["content"] for event in events(stream)) == reply["content"]
    after = counters(http)
    assert after["llamacpp:tokens_predicted_total"] == 10 and all(after[name] >= awake[0][name] for name in awake[0])


def test_a_child_has_no_port_and_shows_no_key_and_a_client_that_leaves_frees_it(http):
    with http.stream("POST", "/completion", json={"prompt": "a", "ignore_eos": True, "stream": True}) as response:
        lines = response.iter_lines()
        next(line for line in lines if line.startswith("data: "))
        for child in model_processes(http.process) or pytest.fail("no child"):
            assert not [each for each in child.net_connections("all") if each.status == psutil.CONN_LISTEN]
            assert KEY not in " ".join(child.cmdline())
        big = post(http, "/tokenize", content="a b " * 15_000, with_pieces=True)  # a reply in several parts
        assert "".join(token["piece"] for token in big["tokens"]) == "a b " * 15_000
        assert http.post("/completion", json={"prompt": 5}).json()["error"]["param"] == "prompt"
        before = counters(http)["llamacpp:tokens_predicted_total"]
    fall_asleep(http)
    assert 0 < counters(http)["llamacpp:tokens_predicted_total"] - before < N_CTX // 2


def test_a_wake_that_fails_is_a_503_in_each_shape_and_the_next_request_tries_again(http):
    fall_asleep(http)
    hidden = http.path.rename(http.path.with_suffix(".hidden"))
    chat = {"messages": [user("a")], "max_tokens": 1}
    whole = http.post("/v1/messages", json=chat)
    assert (whole.status_code, whole.json()["error"]["type"]) == (503, "overloaded_error")
    assert "could not be loaded" in whole.text and "m.gguf" in whole.text and "Retry-After" in whole.headers
    assert http.get("/v1/models/any").json()["status"] == {"value": "sleeping", "failed": True, "exit_code": 1}
    assert http.get("/health").status_code == 200
    hidden.rename(http.path)
    # The status of a stream that has had pings is 200, so the model's own refusal is its last event.
    late = http.post("/v1/messages", json=chat | {"stream": True, "messages": [user("a " * N_CTX)]})
    assert late.status_code == 200 and "\nevent: error\n" in late.text
    assert events(late)[0]["error"]["message"].startswith("prompt is too long")


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (GgtoolError("the GPU was lost"), "the GPU was lost"),
        (MemoryError(), "out of memory"),
        (KeyError("private"), "an internal error; the server's log has the details"),
    ],
)
def test_a_model_that_fails_tells_its_requests_why_and_the_server_stays(error, cause):
    def fail_once_busy():
        if not http.engine.is_idle:
            raise error
        return True

    with scripted_server(sleep_idle_seconds=600) as http:
        http.script, http.holds = "Never written.", fail_once_busy
        response = http.post("/completion", json={"prompt": "a"})
        assert (response.status_code, response.json()["error"]["message"]) == (503, f"the model failed: {cause}")
        assert http.get("/health").status_code == 200


def test_a_model_that_does_not_fit_at_the_start_ends_the_server_with_the_numbers():
    result = ggtool("serve", "-m", TRUNK, *FLAGS, "--port", 0, "-c", 1 << 24, "-np", 64, "-kvu", expect=1)
    assert "does not fit" in result.stderr and "GiB" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.skipif(IS_WINDOWS, reason="Windows has no /dev/stdin")
def test_a_server_that_never_sleeps_reads_a_piped_template_and_ends_with_its_model():
    arguments = ("-m", TRUNK, *FLAGS[:-2], "--port", 0, "--chat-template-file", "/dev/stdin")
    with start("serve", *arguments, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            process.stdin.write("[{{ messages[0].content }}]")
            process.stdin.close()
            port = next(line for line in process.stderr if line.startswith("listening on")).rpartition(":")[2]
            with client_for(int(port)) as http:
                assert post(http, "/apply-template", messages=[user("a")]) == {"prompt": "[a]"}
            (child,) = psutil.Process(process.pid).children()
            child.kill()
            assert process.wait(120) == 1
            assert process.stderr.read().startswith("error: the model failed: its process ended with exit code")
        finally:
            process.kill()
