"""A hit gives the bits of a cold run, and reads little."""

import logging
import random
from functools import cache

import pytest
from support.backends import GPUS
from support.engines import GREEDY, LONG, SHORT, TURN_END, TURN_START, engine_for, generate, generate_together, ids
from support.files import TRUNK

from ggtool.engine.cache.spacing import checkpoint_lengths, least_useful
from ggtool.engine.request import Progress, QueueFullError, Request
from ggtool.errors import RequestError

OPEN_REPLY = [TURN_START, *b"assistant\n", 510, 10]


def turn(seed, length):
    return [TURN_START, *random.Random(seed).choices(range(32, 127), k=length), TURN_END, 10]


@cache
def cold_engine(path):
    return engine_for(path, spec_type="none", n_ctx=4096, cache_bytes=0)


def check(engine, prompt, path=TRUNK, max_tokens=12):
    tokens, done = generate(engine, prompt, max_tokens=max_tokens)
    assert tokens == generate(cold_engine(path), prompt, max_tokens=max_tokens, cache_prompt=False)[0]
    return ids(tokens), done.timings


def test_a_long_conversation_survives_a_side_request_and_an_edit(grafted, caplog):
    engine, history = engine_for(grafted, n_ctx=4096), turn(0, 3000)
    reply, _ = check(engine, history + OPEN_REPLY, max_tokens=40)
    n_bytes = engine.cache.n_bytes
    check(engine, turn(1, 100) + OPEN_REPLY)
    # One page of two layers, the head's cache, and three checkpoints. All the trunk's keys would be 6 MB.
    assert engine.cache.n_bytes - n_bytes < 256 * 2048 + 3060 * 1024 + 3 * 900_000

    new = [TURN_END, 10, *turn(2, 50), *OPEN_REPLY]
    with_thought = [*history, *OPEN_REPLY, *reply, *new]
    without = [*history, *OPEN_REPLY[:-2], *reply[20:], *new]
    _, timings = check(engine, with_thought)
    assert timings.n_prompt == len(new) + 1 and timings.n_accepted > 0
    assert check(engine, without)[1].n_prompt <= 20 + len(new) + 16

    edited = without.copy()
    edited[-150] ^= 1
    with caplog.at_level(logging.INFO):
        assert check(engine, edited)[1].n_prompt < 400
    assert f"differs from the nearest cached one at token {len(edited) - 150}" in caplog.text


@pytest.mark.parametrize(
    ("spec_type", "draft", "window"),
    [("draft-mtp", None, 0), ("draft-mtp", None, 100), ("draft-dflash", "dflash2", 0), ("draft-simple", "cousin", 0)],
)
def test_the_drafter_drafts_after_a_hit_as_it_would_have(grafted, draft_files, spec_type, draft, window):
    """Each other request overwrites its cache, or takes its ring right round."""

    def n_drafts(*others):
        engine = engine_for(grafted, draft_files[draft], spec_type=spec_type, draft_window=window, prefill_rows=16)
        generate(engine, LONG, max_tokens=1)
        for other in others:
            generate(engine, other, max_tokens=300)
        timings = generate(engine, [*LONG, 32])[1].timings
        assert timings.n_prompt <= 16
        return timings.n_drafted, timings.n_accepted

    assert n_drafts() == n_drafts(turn(1, 100)) == n_drafts([*LONG, 65], turn(1, 100))


@pytest.mark.parametrize(
    ("model", "draft", "settings"),
    [
        ("hybrid", None, {"n_slots": 1, "kv_vram_cells": 304}),
        ("hybrid", "dflash2", {"n_slots": 3, "spec_type": "ngram-mod,draft-dflash", "cache_bytes": 9 << 20}),
        (
            "hybrid",
            "cousin",
            {"n_slots": 2, "spec_type": "draft-simple,draft-mtp", "max_checkpoints": 2, "ingest_tail": 70},
        ),
        ("dense", None, {"n_slots": 2, "spec_type": "ngram-mod"}),
        ("dense", None, {"n_slots": 1, "cache_bytes": 200_000}),
    ],
)
def test_any_mix_of_turns_edits_and_cancellations_gives_the_cold_text(
    grafted, dense, draft_files, model, draft, settings
):
    path, plain = (grafted, TRUNK) if model == "hybrid" else (dense, dense)
    engine = engine_for(path, draft_files[draft], n_ctx=1024, kv_unified=True, prefill_rows=64, **settings)
    rng, pool, n_cached = random.Random(1), [[65]], 0

    def next_prompt():
        base = rng.choice(pool[-6:])
        kept = base[: rng.choice([0, rng.randrange(len(base)), len(base), len(base)])][:600]
        return [*kept, *rng.choices(range(32, 127), k=rng.choice([1, 20, 280]))]

    for _ in range(14):
        dropped = engine.submit(Request(next_prompt(), GREEDY), lambda _: None)
        for _ in range(rng.randrange(4)):
            engine.step()
        dropped.cancel()
        pool.append(dropped.tokens)
        requests = [Request(next_prompt(), GREEDY, rng.choice([1, 9]), n_probs=3) for _ in range(rng.randint(1, 3))]
        for request, (tokens, done) in zip(requests, generate_together(engine, requests), strict=True):
            assert (
                tokens
                == generate(cold_engine(plain), request.prompt, max_tokens=request.max_tokens, cache_prompt=False)[0]
            )
            pool.append([*request.prompt, *ids(tokens)])
            n_cached += done.timings.n_cached
        assert engine.cache.n_bytes <= engine.plan.cache_bytes
    assert n_cached > 1500


@pytest.mark.parametrize("backend", ["reference", *GPUS])
def test_pages_and_checkpoints_come_back_on_every_back_end(grafted, backend):
    engine = engine_for(grafted, backend=backend, n_slots=2, n_ctx=256, kv_vram_cells=2 * 37)
    first, _ = generate(engine, LONG[:70], max_tokens=4, slot=1)
    generate(engine, turn(1, 40), max_tokens=1, slot=1)
    for slot in (0, 1):
        again, done = generate(engine, LONG[:70], max_tokens=4, slot=slot)
        assert (again, done.slot, done.timings.n_prompt) == (first, slot, 1)


def test_a_prompt_that_was_dropped_goes_on_where_it_was_even_after_another(grafted):
    engine, prompt, events = engine_for(grafted, prefill_rows=100), turn(0, 700), []
    job = engine.submit(Request(prompt, GREEDY, report_progress=True), events.append)
    for _ in range(3):
        engine.step()
    job.cancel()
    assert [(e.total, e.cached, e.processed) for e in events if isinstance(e, Progress)] == [
        (703, 0, n) for n in (0, 100, 200, 300)
    ]
    generate(engine, SHORT)
    assert check(engine, prompt)[1].n_cached == 300


def test_short_requests_go_before_a_long_conversation_when_memory_is_short(grafted):
    engine, history = engine_for(grafted, n_ctx=4096, cache_bytes=8 << 20), turn(0, 2000) + OPEN_REPLY
    generate(engine, history, max_tokens=4)
    for seed in range(1, 9):
        generate(engine, turn(seed, 80) + OPEN_REPLY, max_tokens=4)
    assert check(engine, history)[1].n_prompt <= 16
    assert check(engine, turn(1, 80) + OPEN_REPLY)[1].n_prompt > 64  # so memory was short


def test_sessions_that_part_in_mid_turn_share_their_opening_from_the_third_on(grafted):
    engine, opening = engine_for(grafted, n_ctx=4096), turn(0, 349)[:-2]
    sessions = [[*opening, 200 + seed, *turn(seed, 420)[1:], *OPEN_REPLY] for seed in range(1, 5)]
    assert [check(engine, prompt, max_tokens=2)[1].n_cached for prompt in sessions] == [0, 0, 350, 350]


def test_checkpoints_are_denser_near_the_end():
    prompt = [0] * 30_000
    prompt[500] = prompt[20_000] = prompt[29_000] = prompt[29_993] = TURN_END
    assert checkpoint_lengths(prompt, 0, [], {TURN_END}) == [501, 8192, 16384, 24576, 25903, 28975, 29001, 29743, 29994]
    lengths = list(range(1000, 101_000, 1000))
    while len(lengths) > 8:
        del lengths[least_useful(lengths)]
    assert lengths[-2:] == [99_000, 100_000] and lengths[0] < 70_000


def test_the_queue_is_bounded_and_a_cancelled_request_leaves_it():
    engine = engine_for(TRUNK, max_queue=1)
    jobs = [engine.submit(Request(SHORT, GREEDY), lambda _: None) for _ in range(2)]
    engine.step()
    with pytest.raises(QueueFullError):
        engine.submit(Request(SHORT), lambda _: None)
    status = engine.status()
    assert (status.n_processing, status.n_waiting, status.slots[0].task_id) == (1, 1, jobs[0].id)
    with pytest.raises(RequestError, match="slot 0 is busy"):
        engine.erase_slot(0)
    for job in jobs:
        job.cancel()
    assert engine.is_idle and len(generate(engine, SHORT)[0]) == 48
