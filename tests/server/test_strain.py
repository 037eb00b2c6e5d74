"""A server with one slot and a queue of one, a key, and clients that leave."""

import json
import socket
from contextlib import ExitStack, contextmanager

import pytest
from support.files import TRUNK
from support.platforms import ask_to_stop
from support.processes import post, server, wait_until

ENDLESS = {"prompt": "a", "ignore_eos": True}  # 200,000 tokens
LONG_PROMPT = {"prompt": [1] * 190_000, "n_predict": 1}
SMALL = ("-m", TRUNK, "--backend", "cpu", "-t", 1, "-c", 200_000, "--spec-type", "none")


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.txt"
    keys.write_bytes("\ufeff# keys\r\n\r\n  clé-3 \r\n".encode())
    flags = ("--max-queue", 1, "--sse-ping-interval", 0.05, "--api-key", "one, two", "--api-key-file", keys)
    with server(*SMALL, *flags, "--metrics") as client:
        client.headers["Authorization"] = "Bearer one"
        yield client


def load(http):
    lines = dict(line.split() for line in http.get("/metrics").text.splitlines() if "requests_" in line[:19])
    return tuple(int(float(lines[f"llamacpp:requests_{name}"])) for name in ("processing", "deferred"))


@contextmanager
def unread(http, body):
    """A request whose client leaves at the end of the block."""
    data = json.dumps(body).encode()
    head = b"POST /completion HTTP/1.1\r\nHost: a\r\nX-Api-Key: one\r\nContent-Length: %d\r\n\r\n" % len(data)
    with socket.create_connection((http.base_url.host, http.base_url.port)) as connection:
        connection.sendall(head + data)
        yield


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("body", [ENDLESS, LONG_PROMPT], ids=["decode", "prefill"])
def test_a_client_that_leaves_frees_its_slot(http, body, stream):
    with unread(http, body | {"stream": stream}):
        (slot,) = wait_until(lambda: [slot for slot in http.get("/slots").json() if slot["is_processing"]])
        assert slot["next_token"][0]["n_remain"] > 0 and http.get("/health").status_code == 200
    wait_until(lambda: load(http) == (0, 0))
    assert http.get("/slots").json()[0]["n_positions"] < 100_000  # so it did not simply run to its end
    assert post(http, "/completion", prompt="b", n_predict=2)["tokens_predicted"] == 2


def test_a_waiting_stream_gets_comments_and_a_full_queue_is_a_503(http):
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2, "stream": True}
    with ExitStack() as busy:
        busy.enter_context(unread(http, ENDLESS))
        wait_until(lambda: load(http) == (1, 0))
        with unread(http, ENDLESS):
            wait_until(lambda: load(http) == (1, 1))
            for path, kind in (("/v1/chat/completions", "unavailable_error"), ("/v1/messages", "overloaded_error")):
                full = http.post(path, json=body)
                assert (full.status_code, full.headers["Retry-After"], full.json()["error"]["type"]) == (503, "1", kind)
        wait_until(lambda: load(http) == (1, 0))
        assert "busy" in http.post("/slots/0?action=erase").json()["error"]["message"]
        with http.stream("POST", "/v1/messages", json=body) as waiting:
            lines = filter(None, waiting.iter_lines())
            assert [next(lines), next(lines)] == [": keep-alive"] * 2
            busy.close()
            assert list(lines)[-1] == 'data: {"type":"message_stop"}'


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": "bearer two"}, 200),
        ({"Authorization": "Bearer wrong", "x-api-key": "clé-3".encode()}, 200),
        ({"Authorization": "Bearer on"}, 401),
        ({"Authorization": "Basic one"}, 401),
        ({"Authorization": "Bearer # keys"}, 401),
        ({"Authorization": "", "x-api-key": b"\xff"}, 401),
    ],
)
def test_a_key_is_needed_except_for_health_and_the_page(http, headers, status):
    assert [http.get(path, headers=headers).status_code for path in ("/props", "/health", "/")] == [status, 200, 200]
    if status == 401:
        assert http.post("/v1/messages", headers=headers).json()["error"]["type"] == "authentication_error"


def test_a_browser_may_ask_first_and_read_a_refusal(http):
    page = {"Origin": "http://localhost:3000", "Authorization": ""}
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    preflight, refusal = http.options("/v1/messages", headers=page | asked), http.get("/props", headers=page)
    assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (200, "authorization")
    assert (refusal.status_code, refusal.headers["access-control-allow-origin"]) == (401, "*")
    assert http.options("/completion", headers={"Authorization": ""}).status_code == 204


def test_a_long_prompt_is_filled_with_anthropics_own_pings(http):
    body = {"messages": [{"role": "user", "content": "~" * 60_000}], "max_tokens": 1, "stream": True}
    with http.stream("POST", "/v1/messages", json=body) as reading:
        names = (line for line in reading.iter_lines() if line.startswith("event:"))
        assert [next(names), next(names)] == ["event: message_start", "event: ping"]


def test_a_request_to_stop_lets_requests_finish_and_a_second_one_does_not_wait():
    with server(*SMALL, "-np", 2, "--drain-timeout", -1) as http, ExitStack() as stack:
        bounded, endless = (
            stack.enter_context(http.stream("POST", "/completion", json=ENDLESS | {"stream": True, "n_predict": limit}))
            for limit in (600, -1)
        )
        ask_to_stop(http.process)
        wait_until(lambda: http.get("/health").status_code == 503)
        assert "shutting down" in http.post("/completion", json=ENDLESS).text
        assert json.loads(bounded.read().splitlines()[-2][6:])["tokens_predicted"] == 600
        ask_to_stop(http.process)
        assert json.loads(endless.read().splitlines()[-2][6:])["error"]["code"] == 503
        assert http.process.wait() == 0
