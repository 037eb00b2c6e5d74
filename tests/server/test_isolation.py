"""A costly request is slow or fails alone, and a limit is named. benchmarks/server_isolation.py has the times."""

import asyncio
import json
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import psutil
import pytest
from support.chats import RowByRow, user
from support.engines import GREEDY, SHORT, engine_for, generate, ids
from support.files import TRUNK
from support.processes import post, wait_until
from support.scripted import scripted_server

from ggtool.engine.request import ContextExceededError, Done, MaskPendingError, Request
from ggtool.errors import RequestError
from ggtool.processes import workers
from ggtool.prompting.chat import Chat, prepare_chat
from ggtool.prompting.messages import ChatMessage
from ggtool.server.apis import bodies
from ggtool.server.http import intake

YES = {"prompt": "a", "grammar": 'root ::= "yes"'}
OBJECTS = [{"properties": {f"{i} {j}": {} for j in range(1000)}} for i in range(50)]
COSTLY = {"prompt": "a", "json_schema": {"anyOf": OBJECTS}}


@pytest.fixture(scope="module")
def http():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workers, "_WATCH_SECONDS", 0.005)  # or a fast machine ends a costly task between two looks
        with scripted_server(parallel=2, ctx_size=8192, cors_origins=["https://good.example"]) as client:
            client.script = "yes"
            yield client


def refusal(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def test_a_long_chain_of_references_is_served(http):
    links = {f"d{i}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{i + 1}"}}} for i in range(1000)}
    schema = {"$ref": "#/$defs/d0", "$defs": links | {"d1000": {}}}
    assert post(http, "/completion", prompt="a", json_schema=schema, n_predict=1)["content"] == "{"


def test_a_task_past_its_time_is_ended_and_the_next_gets_a_new_process(http, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(workers, "MAX_SECONDS", 0.01)
        assert refusal(http.post("/completion", json=COSTLY)).endswith("the limit of 0.01 s of processor time")
    assert post(http, "/completion", **YES)["content"] == "yes"


def test_a_request_whose_worker_is_killed_gets_another(http):
    assert post(http, "/completion", **YES)["content"] == "yes"
    worker = (idle := http.router.only_model.process.workers._idle)[-1]
    (process := psutil.Process(worker.process.pid)).suspend()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED)  # until then, it may still answer a task
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(post, http, "/completion", **YES)
        wait_until(lambda: worker not in idle)
        worker.process.kill()
        assert reply.result()["content"] == "yes"


def test_a_grammars_worker_that_dies_between_two_masks_is_replaced_in_mid_reply(http):
    def holds():
        is_held = any(slot.n_decoded >= 5 for slot in http.engine.status().slots)
        return is_held and not has_stopped.set()

    has_stopped, http.holds = threading.Event(), holds
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(post, http, "/completion", prompt="a", grammar='root ::= "yes" "!"{60} "."')
        assert has_stopped.wait(120)
        (worker,) = [each for each in http.host._workers[:-1] if each not in http.host._free_workers]
        worker.submit("grammar", bool).result()  # whatever it was last asked is done
        (killed := worker._idle[0]).kill()
        http.holds = lambda: False
        assert reply.result()["content"] == "yes" + "!" * 60 + "."
    assert wait_until(lambda: worker._idle) != [killed]


@pytest.mark.parametrize(
    ("path", "body", "limit"),
    [
        ("/completion", b'{"prompt": [%s1]}' % (b"1," * (1 << 21)), "2097152 values"),
        ("/v1/messages", b'{"messages": [%s{}]}' % (b"{}," * (1 << 18)), "262144 objects and arrays"),
        ("/v1/messages/count_tokens", json.dumps({"messages": [user("a" * (9 << 20))]}), "8388608 characters"),
        ("/completion", json.dumps({"prompt": "a", "json_schema": {"required": list(map(str, range(1025)))}}), "1024"),
    ],
    ids=["values", "containers", "text", "properties"],
)
def test_a_refusal_names_its_limit(http, path, body, limit):
    assert f"limit of {limit}" in refusal(http.post(path, content=body))


def test_a_text_of_many_windows_is_refused_before_it_is_rendered(http, monkeypatch):
    model = http.router.only_model.process.text
    monkeypatch.setattr(model.template, "prompt", lambda *_: pytest.fail("it was rendered"))
    with pytest.raises(ContextExceededError):
        prepare_chat(model, Chat([ChatMessage("tool", ["a" * (9 << 20)])]), Request([]))


@pytest.mark.parametrize(("path", "status"), [("/completion", 413), ("/nothing", 404)])
def test_a_client_that_sends_its_whole_body_first_can_read_the_refusal(http, monkeypatch, path, status):
    monkeypatch.setattr(intake, "MAX_BODY_BYTES", 1 << 20)
    with closing(HTTPConnection(http.base_url.host, http.base_url.port)) as connection:
        connection.request("POST", path, bytes(32 << 20), {"Connection": "close"})
        response = connection.getresponse()
        assert response.status == status and (b"the limit of 1 MiB" in response.read()) == (status == 413)


def test_large_bodies_share_a_limit_and_one_that_stalls_gives_up_its_share(http, monkeypatch):
    monkeypatch.setattr(intake, "MAX_BODY_BYTES", 8 << 20)
    padded = b'{"content": "a"}'.ljust(5 << 20)
    with closing(HTTPConnection(http.base_url.host, http.base_url.port)) as slow:
        slow.request("POST", "/tokenize", padded, {"Content-Length": str(len(padded) + 2)})
        wait_until(lambda: http.router.intake.n_bytes == len(padded))
        refused = http.post("/tokenize", content=padded)
        assert refused.status_code == 503 and "the limit of 8 MiB together" in refused.text
        assert http.post("/tokenize", content=padded[: 4 << 20]).status_code == 200
        with monkeypatch.context() as patch:
            patch.setattr(intake, "STALL_SECONDS", 0.01)
            slow.send(b" ")
            assert slow.getresponse().status == 408
    assert http.post("/tokenize", content=padded).status_code == 200


def test_the_server_itself_parses_no_large_body_to_find_its_model(http, monkeypatch):
    monkeypatch.setattr("ggtool.server.http.router.parse_body", lambda *_: pytest.fail("it was parsed here"))
    body = json.dumps({"prompt": "🙂" * 50_000, "model": "a"}).encode()
    assert asyncio.run(http.router.address([body])) == ("a", None)


@pytest.mark.parametrize(("limit", "count"), [("MAX_VALUES", 5), ("MAX_CONTAINERS", 4)])
def test_the_count_of_a_bodys_values_skips_strings(monkeypatch, limit, count):
    text = json.dumps({"a,[": ['\\",{', "\\", '"'], "b": [[], 1]}).encode()
    monkeypatch.setattr(bodies, limit, count)
    bodies.parse_body(text, bodies.Body)
    monkeypatch.setattr(bodies, limit, count - 1)
    with pytest.raises(RequestError, match=f"limit of {count - 1} "):
        bodies.parse_body(text, bodies.Body)


def test_a_large_reply_comes_whole_in_pieces(http):
    large, small = (http.post("/tokenize", json={"content": "é" * n, "with_pieces": True}) for n in (50_000, 1))
    assert large.json()["tokens"] == [{"id": b, "piece": [b]} for b in "é".encode()] * 50_000
    assert large.headers["transfer-encoding"] == "chunked"
    assert int(small.headers["content-length"]) == len(small.content)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.example", "Content-Type": "text/plain"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "https://good.example"}, 200),
        ({"Origin": "http://localhost:1", "Host": "localhost:1"}, 200),
        ({"Origin": "http://other.example", "Host": "other.example"}, 403),
        ({"Host": "localhost.other.example:80"}, 403),
        ({"Host": "[::1]:80"}, 200),
    ],
)
def test_other_sites_are_kept_out(http, headers, status):
    assert http.post("/completion", content=b'{"prompt": "a"}', headers=headers).status_code == status


def test_a_refusal_is_one_line_in_the_log(http, caplog):
    with caplog.at_level("INFO", "ggtool"):
        http.get("/v1/nothing")
        http.post("/completion", json={"prompt": "a", "top_p": 2})
    assert caplog.messages == [
        "GET /v1/nothing: 404 this server has no route /v1/nothing",
        "POST /completion: 400 top_p: Input should be less than or equal to 1",
    ]


class Stalling(RowByRow):
    """Allows anything, but at some places its mask fails, or does not come until `future` is done."""

    def __init__(self, stalls=lambda n_accepted, draft: False, error=None):
        self.n_accepted, self.future, self._stalls, self._error = 0, Future(), stalls, error

    def mask(self, draft):
        if self._stalls(self.n_accepted, draft) and not self.future.done():
            raise self._error or MaskPendingError(self.future)
        return np.full(16, 2**32 - 1, np.uint32)

    def accept(self, token):
        self.n_accepted += 1


@pytest.fixture(scope="module")
def engine(grafted):
    return engine_for(grafted, n_slots=2, max_draft=4)


@pytest.fixture(scope="module")
def expected():
    return ids(generate(engine_for(TRUNK), SHORT, max_tokens=24)[0])


def test_a_reply_that_waits_for_its_grammar_sits_out_and_then_goes_on(engine, expected):
    slow, replies = Stalling(lambda n_accepted, draft: n_accepted >= 5), ([], [])
    waiting = engine.submit(Request(SHORT, GREEDY, 24, constraint=slow), replies[0].append)
    neighbour = engine.submit(Request(SHORT, GREEDY, 24), replies[1].append)
    while not neighbour.is_over:
        engine.step()
    assert 5 <= len(replies[0]) < 10
    slow.future.set_result(None)
    while not waiting.is_over:
        engine.step()
    assert [(ids(reply[:-1]), type(reply[-1])) for reply in replies] == [(expected, Done)] * 2


@pytest.mark.parametrize("error", [RequestError("grammar", "too deep"), None], ids=["fails", "is late"])
def test_a_mask_past_a_draft_that_does_not_come_only_costs_the_draft(engine, expected, error, monkeypatch):
    monkeypatch.setattr("ggtool.engine.run.fairness.MAX_CREDIT", 0.02)
    constraint = Stalling(lambda n_accepted, draft: len(draft) > 1 and n_accepted < 8, error)
    tokens, done = generate(engine, SHORT, max_tokens=24, constraint=constraint)
    assert ids(tokens) == expected and done.timings.n_accepted > 0
