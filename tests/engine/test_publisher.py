"""When a reply's tokens are emitted, by a clock that the test moves."""

import time
from types import SimpleNamespace

import pytest
from support.engines import GREEDY, SHORT, engine_for, generate

from ggtool.engine.request import Request, Token
from ggtool.engine.run import publisher


def batches_of(engine, monkeypatch, round_seconds, **options):
    """The tokens that each round emits, for the rounds that emit any."""
    now, events, batches = time.perf_counter() + 1, [], []
    monkeypatch.setattr(publisher, "time", SimpleNamespace(perf_counter=lambda: now))
    job = engine.submit(Request(SHORT, GREEDY, 25, n_probs=3, **options), events.append)
    while not job.is_over:
        engine.step()
        batches.append([event for event in events if isinstance(event, Token)])
        events.clear()
        now += round_seconds
    return list(filter(None, batches))


@pytest.mark.parametrize(
    ("round_seconds", "sizes"), [(0.01, [1, 10, 10, 4]), (0.03, [1] + [3] * 8), (0.09, [1] * 25), (2, [1] * 25)]
)
def test_tokens_gather_for_the_nearest_number_of_rounds(plain_trunk, monkeypatch, round_seconds, sizes):
    expected, _ = generate(engine := engine_for(plain_trunk), SHORT, max_tokens=25)
    engine.emit_in_batches(0.1)
    batches = batches_of(engine, monkeypatch, round_seconds)
    assert list(map(len, batches)) == sizes and [token for batch in batches for token in batch] == expected


def test_a_stop_string_ends_a_reply_without_waiting_for_its_batch(plain_trunk, monkeypatch):
    whole, _ = generate(engine := engine_for(plain_trunk), SHORT, max_tokens=25)
    stop = ["".join(token.text for token in whole[5:8])]
    expected, done = generate(engine, SHORT, max_tokens=25, stop=stop)
    engine.emit_in_batches(0.1)
    assert done.reason == "word" and batches_of(engine, monkeypatch, 0.001, stop=stop) == [expected[:1], expected[1:]]


def test_a_job_that_ends_between_two_batches_is_not_kept(plain_trunk, monkeypatch):
    (engine := engine_for(plain_trunk)).emit_in_batches(0.1)
    batches_of(engine, monkeypatch, 0.001)
    engine.step()
    assert not engine._rounds.publisher.jobs
