"""A round whose drafts are queued with their verification gives what a stepwise round gives."""

from collections import defaultdict
from concurrent.futures import Future, wait
from dataclasses import replace

import numpy as np
import pytest
from support.backends import GPUS
from support.chats import RowByRow
from support.engines import (
    GREEDY,
    LONG,
    NANS,
    SHORT,
    engine_for,
    generate,
    generate_together,
    ids,
    record_passes,
)
from support.files import rewrite

from ggtool.engine.request import MaskPendingError, Request
from ggtool.engine.settings import Sampling
from ggtool.formats.metadata import u32
from ggtool.models.batch import Span
from ggtool.models.chooser import Rule

BIASED = Sampling(seed=3, temperature=0.7, top_k=20, logit_bias={100: 2.0})


def was_queued(passes):
    return any(token < 0 for spans in passes for span in spans for token in span.tokens)


def both_ways(engine, requests):
    """The replies, which must be the same either way down to their counts of drafts."""
    outcomes, passes = [], record_passes(engine.trunk)
    for queues in (False, True):
        engine.chain.queues_drafts = queues
        replies = generate_together(engine, [replace(request, cache_prompt=False, n_probs=3) for request in requests])
        outcomes.append(
            [(tokens, done.reason, done.timings.n_drafted, done.timings.n_accepted) for tokens, done in replies]
        )
        assert was_queued(passes) == queues
    assert outcomes[0] == outcomes[1]
    return outcomes[0]


@pytest.mark.parametrize("sampling", [GREEDY, BIASED], ids=["greedy", "sampled"])
@pytest.mark.parametrize("backend", ["cpu", *GPUS])
def test_a_stop_token_or_a_limit_inside_a_draft(grafted, tmp_path, backend, sampling):
    engine = engine_for(grafted, backend=backend, max_draft=3, n_ctx=64)
    assert engine.chain.queues_drafts == (backend != "cpu")
    passes = record_passes(engine.trunk)
    ((whole, reason, _, n_accepted),) = both_ways(engine, [Request(SHORT, sampling, 10)])
    assert (len(whole), reason) == (10, "limit") and n_accepted > 0

    # A token that was accepted as a draft is never an anchor. It now ends the reply, or is the last drafted.
    anchors = {spans[0].position - len(SHORT) for spans in passes}
    place = next(i for i in range(1, 8) if i not in anchors and whole[i].id not in ids(whole[:i]))
    ((tokens, reason, _, _),) = both_ways(engine, [Request(SHORT, sampling, place + 2)])
    assert (ids(tokens), reason) == (ids(whole[: place + 2]), "limit")
    ending = rewrite(grafted, tmp_path / "eos.gguf", {"tokenizer.ggml.eos_token_id": u32(whole[place].id)})
    ((tokens, reason, _, _),) = both_ways(
        engine_for(ending, backend=backend, max_draft=3, n_ctx=64), [Request(SHORT, sampling, 10)]
    )
    assert (ids(tokens), reason) == (ids(whole[: place + 1]), "eos")


@pytest.mark.parametrize("spec_type", ["draft-mtp", "draft-mtp-adaptive", "ngram-mod,draft-mtp", "draft-mtp,ngram-mod"])
def test_several_slots_with_unequal_drafts_beside_a_prompt(grafted, spec_type):
    settings = {
        "spec_type": spec_type,
        "max_draft": 5,
        "n_slots": 3,
        "width_band": 11,
        "prefill_rows": 16,
        "min_copy_match": 3,
    }
    requests = [Request(SHORT, GREEDY, 50), Request(SHORT[:9], BIASED, 33), Request(LONG, BIASED, 40)]
    queued, stepwise = (engine_for(grafted, **settings) for _ in range(2))
    queued.chain.queues_drafts, passes = True, record_passes(queued.trunk)
    found, expected = (
        [
            (tokens, done.timings.n_drafted, done.timings.n_accepted)
            for tokens, done in generate_together(engine, requests)
        ]
        for engine in (queued, stepwise)
    )
    assert found == expected and was_queued(passes)


@pytest.mark.parametrize("repeat_last_n", [2, 64, -1])
@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty", "dry_multiplier"])
def test_penalties_count_the_queued_drafts(grafted, repeat_last_n, penalty):
    """A bonus makes drafts repeat themselves, and the tokens before them."""
    strength = {"presence_penalty": -2.5, "frequency_penalty": -0.3, "dry_multiplier": 0.8}[penalty]
    sampling = Sampling(seed=5, repeat_penalty=1.1, repeat_last_n=repeat_last_n, **{penalty: strength})
    engine = engine_for(grafted, max_draft=5)
    engine.chain.queues_drafts, passes = True, record_passes(engine.trunk)
    tokens, done = generate(engine, SHORT, sampling, 80)
    assert tokens == generate(engine_for(grafted, spec_type="none"), SHORT, sampling, 80)[0]
    assert done.timings.n_accepted > 9 and was_queued(passes)


class LettersAtTimes(RowByRow):
    """Allows only letters after a token that is a multiple of 3, and at every eleventh place."""

    def __init__(self):
        self.tokens = []

    def mask(self, draft):
        tokens = [*self.tokens, *draft]
        assert min(tokens, default=0) >= 0
        if tokens and (tokens[-1] % 3 == 0 or len(tokens) % 11 == 0):
            return np.packbits([97 <= token <= 122 for token in range(512)], bitorder="little").view(np.uint32)

    def accept(self, token):
        self.tokens.append(token)


class Late(LettersAtTimes):
    """At every fourth place its masks miss the round that asks for them."""

    def __init__(self):
        super().__init__()
        self.arrivals = defaultdict(Future)

    def masks(self, draft):
        if len(self.tokens) % 4 == 0 and not (arrival := self.arrivals[len(self.tokens)]).done():
            raise MaskPendingError(arrival)
        return super().masks(draft)


@pytest.mark.parametrize("sampling", [GREEDY, BIASED], ids=["greedy", "sampled"])
@pytest.mark.parametrize("backend", ["cpu", *GPUS])
def test_drafts_go_out_unmasked_and_every_mask_is_obeyed(grafted, backend, sampling):
    n_tokens, settings = 200 if backend == "cpu" else 14, {"backend": backend, "n_ctx": 256}
    plain = engine_for(grafted, spec_type="none", **settings)
    expected, _ = generate(plain, SHORT, sampling, n_tokens, constraint=LettersAtTimes())
    engine = engine_for(grafted, max_draft=3, **settings)
    engine.chain.queues_drafts = engine.backend.is_queued = True
    passes = record_passes(engine.trunk)
    tokens, done = generate(engine, SHORT, sampling, n_tokens, constraint=LettersAtTimes())
    assert tokens == expected and done.timings.n_accepted > n_tokens // 40
    assert all(was_queued([spans]) for spans in passes if spans[0].n_tentative)


@pytest.mark.parametrize("backend", ["cpu", *GPUS])
def test_a_mask_that_misses_its_round_changes_nothing(grafted, backend, monkeypatch):
    monkeypatch.setattr("concurrent.futures.wait", lambda pending, _: wait(pending, 0))
    engine = engine_for(grafted, backend=backend, max_draft=2, n_slots=2, n_ctx=128)
    requests = [Request(SHORT[:n], BIASED, 10, n_probs=3, cache_prompt=False) for n in (3, 5)]
    expected = generate_together(engine, [replace(each, constraint=LettersAtTimes()) for each in requests])
    constraints, replies, n_held = (Late(), Late()), ([], []), 0
    jobs = [
        engine.submit(replace(request, constraint=constraint), reply.append)
        for request, constraint, reply in zip(requests, constraints, replies, strict=True)
    ]
    while not all(job.is_over for job in jobs):
        engine.step()
        for job, constraint in zip(jobs, constraints, strict=True):
            if job.held_logits is not None and not (arrival := constraint.arrivals[len(constraint.tokens)]).done():
                arrival.set_result(n_held := n_held + 1)
    assert [reply[:-1] for reply in replies] == [tokens for tokens, _ in expected] and n_held > 2


def test_a_head_that_chooses_nothing_costs_only_its_drafts(grafted, tmp_path, caplog):
    engine = engine_for(rewrite(grafted, tmp_path / "head.gguf", tensors={"blk.4.attn_norm.weight": NANS}))
    ((tokens, _, n_drafted, _),) = both_ways(engine, [Request(SHORT, GREEDY, 24)])
    assert (tokens, n_drafted) == (generate(engine_for(grafted), SHORT, max_tokens=24)[0], 0)
    assert "acceptance is near zero" in caplog.text


@pytest.mark.parametrize(
    ("sampling", "settings"),
    [(GREEDY, {"draft_p_min": 0.2}), (BIASED, {"draft_sampling": "probabilistic"})],
    ids=["confidence", "proposals"],
)
def test_what_needs_the_host_between_tokens_stays_stepwise(grafted, sampling, settings):
    engine = engine_for(grafted, **settings)
    engine.chain.queues_drafts, passes = True, record_passes(engine.trunk)
    assert generate(engine, SHORT, sampling)[1].timings.n_drafted > 0 and not was_queued(passes)


def test_the_planner_is_charged_the_devices_time_for_drafts_and_the_rest_for_the_pass(grafted, monkeypatch):
    """By a clock on which the host takes 1 to queue the drafts, they run for 30, and the pass for 500 after them."""
    engine, now, costs = engine_for(grafted, max_draft=3), [0], []
    engine.chain.queues_drafts = True
    job = engine.submit(Request(SHORT, GREEDY), lambda _: None)
    while not job.is_decoding:
        engine.step()

    def taking(seconds, action):
        return lambda *arguments: now.append(now[-1] + seconds) or action(*arguments)

    (drafter,) = engine.chain.drafters
    monkeypatch.setattr("time.perf_counter", lambda: now[-1])
    monkeypatch.setattr(drafter, "queue", taking(1, drafter.queue))
    monkeypatch.setattr(engine.backend.stopwatch, "seconds", lambda: 30)
    monkeypatch.setattr(engine.trunk, "start", taking(29 + 500, engine.trunk.start))
    monkeypatch.setattr(engine.chain.planner, "add_cost", lambda *cost: costs.append(cost))
    engine.step()
    assert costs == [(drafter, 3, 30), (None, 4, 500)] and job.timings.n_drafted == 3


def test_a_stand_in_is_refused_once_its_round_is_over(grafted):
    engine = engine_for(grafted)
    (stand_in,) = engine.models.head.queue([Span(0, 0, [1], n_outputs=1)], [Rule()])
    engine.trunk.run([Span(0, 0, [1, stand_in], n_outputs=1)], [Rule()])
    with pytest.raises(ValueError, match="does not fit"):
        engine.trunk.run([Span(0, 0, [1, stand_in], n_outputs=1)], [Rule()])


@pytest.mark.parametrize("n_slots", [1, 3])
def test_plans_made_ahead_and_tokens_emitted_late_change_no_reply(grafted, n_slots):
    """One reply ends at its limit, one at a stop string, and one copies its prompt."""
    plain = engine_for(grafted, spec_type="none")
    word = "".join(token.text for token in generate(plain, SHORT, BIASED, 40)[0][30:33])
    requests = [Request(SHORT, GREEDY, 37), Request(SHORT, BIASED, 60, stop=[word]), Request(LONG * 2, GREEDY, 50)]
    engine = engine_for(grafted, spec_type="auto", n_slots=n_slots, n_ctx=1024 * n_slots)
    engine.chain.queues_drafts = engine.backend.is_queued = True
    verdicts, still_holds = [], engine.chain._still_holds
    engine.chain._still_holds = lambda *plan: verdicts.append(still_holds(*plan)) or verdicts[-1]
    found, expected = (
        [(tokens, done.reason) for tokens, done in generate_together(each, requests)] for each in (engine, plain)
    )
    assert found == expected and [reason for _, reason in found] == ["limit", "word", "limit"]
    assert any(verdicts)
