"""Costly requests beside an ordinary one. benchmarks/server_isolation.py has the times."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from support.costly_requests import costly_inputs
from support.files import TRUNK
from support.processes import post, server

NEIGHBOUR = {"prompt": "a", "n_predict": 300, "ignore_eos": True, "temperature": 0}


@pytest.fixture(scope="module")
def http():
    with server("-m", TRUNK, "--backend", "cpu", "-t", 1, "-np", 2, "-c", 16384, "--spec-type", "none") as client:
        yield client


def test_each_is_served_or_names_its_limit_and_a_neighbour_gets_the_same_reply(http):
    expected, is_over = post(http, "/completion", **NEIGHBOUR)["content"], threading.Event()

    def neighbour():
        n_replies = 0
        while not is_over.is_set():
            assert post(http, "/completion", **NEIGHBOUR)["content"] == expected
            assert http.get("/health").status_code == 200
            n_replies += 1
        return n_replies

    with ThreadPoolExecutor(1) as pool:
        replies = pool.submit(neighbour)
        try:
            for name, path, body in costly_inputs():
                with http.stream("POST", path, json=body) as response:
                    text = b"".join(islice(response.iter_bytes(1 << 11), 2)).decode()
                print(f"{name}: {response.status_code} {text[:100]!r}")
                assert response.status_code in (200, 400) and ('"error"' not in text or "the limit of" in text), name
        finally:
            is_over.set()
        assert replies.result() > 1
