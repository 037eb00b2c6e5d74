"""Seeded requests of every shape, to a server that drafts and to one that does not."""

import json
import re
from collections import Counter

from support.files import CHAT_TEMPLATE, TRUNK
from support.processes import server
from support.random_requests import Requests, ask

FLAGS = ("--chat-template-file", CHAT_TEMPLATE, "--backend", "cpu", "-t", 1, "-np", 2, "-c", 8192)
# Times, and what a cache or a draft saved.
UNSTABLE = re.compile(r"timings|created.*|completed_at|time_ms|.*cache.*|input_tokens|id_slot|processed")


def steady(value):
    if isinstance(value, dict):
        return {key: steady(item) for key, item in value.items() if not UNSTABLE.fullmatch(key)}
    if isinstance(value, list):
        return [steady(item) for item in value if not (isinstance(item, dict) and "prompt_progress" in item)]
    return re.sub(r"[0-9a-f]{32}", "", value) if isinstance(value, str) else value


def test_each_gets_a_reply_or_a_reason_and_drafting_changes_neither(grafted):
    requests, statuses, n_accepted = Requests(1), Counter(), 0
    with (
        server("-m", grafted, *FLAGS, "--spec-type", "ngram-mod,draft-mtp", "--spec-ngram-mod-n-match", 2) as drafted,
        server("-m", TRUNK, *FLAGS, "--spec-type", "none", "-a", grafted.name) as plain,
    ):
        for _ in range(80):
            path, body = requests.request()
            (status, reply), expected = (ask(http.base_url.port, path, body) for http in (drafted, plain))
            assert (status, steady(reply)) == (expected[0], steady(expected[1])), body
            statuses[status] += 1
            n_accepted += sum(map(int, re.findall(r'"draft_n_accepted": (\d+)', json.dumps(reply[-1]))))
    assert statuses[200] > 35 and statuses[400] > 10 and n_accepted > 30
