"""Mixed requests from many clients, a tenth of them dropped midway."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
from support.mixed_requests import ask, make_case
from support.processes import server

N_CLIENTS = 16


def test_each_reply_is_the_one_that_its_request_gets_alone(grafted, scaled):
    cases, outcomes, resident = list(map(make_case, range(scaled(1000)))), [], {}
    flags = ["-m", grafted, "--backend", "cpu", "-t", 1, "--temp", 0]
    with server(*flags, "-np", 4, "--max-queue", 10, "--cache-ram", 16) as http, ThreadPoolExecutor(N_CLIENTS) as pool:
        own = psutil.Process(http.process.pid)
        watched = [own, *own.children()]

        def run(index):
            resident[index] = sum(each.memory_info().rss for each in watched)
            return ask(http, cases[index], outcomes, is_dropped=index % 10 == 9)

        replies = list(pool.map(run, range(len(cases))))
    print(dict(Counter(outcomes)), "resident MiB at each tenth:", end=" ")
    print(*(resident[tenth * (len(cases) - 1) // 10] >> 20 for tenth in range(11)))
    assert set(outcomes) <= {"answered", "dropped", "queue full"}
    assert outcomes.count("answered") == len(cases) - len(cases) // 10
    with server(*flags, "--spec-type", "none") as http:
        for (path, body), reply in zip(cases, replies, strict=True):
            assert reply is None or reply == ask(http, (path, body | {"cache_prompt": False}), []), body
