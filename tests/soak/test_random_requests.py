"""Many seeded requests for every API, sound and unsound, to a server under a memory cap."""

import sys
from collections import Counter

from support.files import CHAT_TEMPLATE, TRUNK
from support.processes import server
from support.random_requests import Requests, ask

ADDRESS_SPACE_BYTES = 2 << 30  # of each process
FLAGS = ("--chat-template-file", CHAT_TEMPLATE, "--backend", "cpu", "-t", 1, "-np", 2, "-c", 8192, "--cache-ram", 256)


def cap_memory():
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE_BYTES,) * 2)


def test_each_gets_a_well_formed_reply_or_a_reason(scaled):
    requests, statuses, faults = Requests(0), Counter(), []
    with server("-m", TRUNK, *FLAGS, preexec_fn=cap_memory if sys.platform == "linux" else None) as http:
        for index in range(scaled(20_000)):
            path, body = requests.request()
            try:
                statuses[ask(http.base_url.port, path, body)[0]] += 1
            except (AssertionError, ValueError, KeyError) as error:
                faults.append(f"request {index}: {path} {body.decode()}: {error!r:.600}")
    print(dict(statuses))
    assert not faults and statuses[200] > statuses[400] > 0
