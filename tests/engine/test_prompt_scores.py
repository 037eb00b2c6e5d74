"""A prompt's scores have the bits of generation, whatever was cached and whoever shares the pass."""

import random

import numpy as np
import pytest
from support.backends import GPUS
from support.engines import DFLASH2, GREEDY, LONG, NANS, SAMPLED, SHORT, engine_for, generate, generate_together, ids
from support.files import DATA, TRUNK, rewrite

from ggtool.engine.cache.disk.identity import stamps_of
from ggtool.engine.request import Failed, Request, Scores, Token
from ggtool.engine.scoring import log_softmax
from ggtool.formats.gguf_read import read_gguf

QUESTION = random.Random(0).choices(range(32, 127), k=600)


def scoring(prompt, n_probs=3, max_tokens=0, **options):
    return Request(prompt, GREEDY, max_tokens, n_probs=n_probs, scores_prompt=True, **options)


def rows_of(events):
    return np.concatenate([event.rows for event in events if isinstance(event, Scores)])


def score(engine, prompt, **options):
    ((events, done),) = generate_together(engine, [scoring(prompt, **options)])
    return rows_of(events), done.timings


@pytest.mark.parametrize("backend", ["cpu", *GPUS])
def test_a_reply_scores_as_it_was_generated(grafted, backend):
    engine = engine_for(grafted, backend=backend, n_ctx=64, max_draft=2, prefill_rows=8)
    prompt = SHORT[:3]
    tokens, _ = generate(engine, prompt, SAMPLED, max_tokens=8)
    rows, timings = score(engine, prompt + ids(tokens))
    assert (len(rows), timings.n_cached, timings.n_predicted) == (10, 0, 0)
    assert rows[2:].tolist() == [[[token.id, token.logprob], *map(list, token.top)] for token in tokens]


def test_scores_are_those_of_the_golden_logits():
    logits = np.load(DATA / "bonsai-tiny.npz")["short_logits"][:11]
    expected = log_softmax(logits.astype(np.float32))[np.arange(11), SHORT[1:12]]
    rows, _ = score(engine_for(TRUNK, backend="reference", n_ctx=16), SHORT[:12], n_probs=0)
    assert rows[:, 0, 0].tolist() == SHORT[1:12]
    np.testing.assert_allclose(rows[:, 0, 1], expected, atol=0.02)  # the keys and values are rounded to 16 bits


@pytest.mark.parametrize("drafter", ["head", "dflash"])
def test_neighbours_change_no_score_and_scores_change_no_reply(grafted, drafter):
    files, drafts = ((grafted,), {}) if drafter == "head" else ((TRUNK, DFLASH2), {"spec_type": "draft-dflash"})
    alone = engine_for(TRUNK, n_ctx=1024, cache_bytes=0)
    engine = engine_for(*files, n_ctx=3072, n_slots=3, prefill_rows=48, **drafts)
    requests = [Request(SHORT, SAMPLED, 24, n_probs=3), scoring(LONG[:100], max_tokens=12), scoring(QUESTION[:70])]
    (reply, _), (first, done), (second, _) = generate_together(engine, requests)
    assert reply == generate(alone, SHORT, SAMPLED, 24)[0]
    assert [each for each in first if isinstance(each, Token)] == generate(alone, LONG[:100], max_tokens=12)[0]
    assert done.timings.n_drafted > 0
    for events, prompt in ((first, LONG[:100]), (second, QUESTION[:70])):
        np.testing.assert_array_equal(rows_of(events), score(alone, prompt, cache_prompt=False)[0])


@pytest.mark.parametrize("is_recurrent", [True, False])
@pytest.mark.parametrize("answer_length", [1, 20])
def test_answers_to_one_question_pay_for_it_once(dense, is_recurrent, answer_length):
    path = TRUNK if is_recurrent else dense
    engine, cold = engine_for(path, n_ctx=1024), engine_for(path, n_ctx=1024, cache_bytes=0)
    prompts = [QUESTION[:200] + [40 + index] * answer_length for index in range(4)]
    n_read = []
    for prompt in prompts:
        rows, timings = score(engine, prompt)
        np.testing.assert_array_equal(rows, score(cold, prompt, cache_prompt=False)[0])
        n_read.append(timings.n_prompt)
    assert n_read[0] == len(prompts[0]) and n_read[1] <= 34 and max(n_read[2:]) <= answer_length + 16


def test_a_prefix_is_skipped_only_if_its_scores_are_known(dense, tmp_path, monkeypatch):
    monkeypatch.setenv("GGTOOL_CACHE", str(tmp_path))
    engine = engine_for(dense, n_ctx=1024)
    engine.cache_on_disk(1 << 30, stamps_of(read_gguf(dense), None))
    generate(engine, QUESTION, max_tokens=1)  # which leaves its keys and values in the slot and on disk
    rows, timings = score(engine, QUESTION, n_probs=2)
    assert (len(rows), timings.n_cached) == (599, 0)
    fewer, timings = score(engine, QUESTION, n_probs=1)
    assert timings.n_cached == 599 and np.array_equal(fewer, rows[:, :2])
    assert score(engine, QUESTION, n_probs=3)[1].n_cached == 0
    engine.erase_slot(0)
    for options in ({}, {"owner": "another key"}, {"cache_prompt": False}):
        ((events, _),) = generate_together(engine, [scoring(QUESTION, **options)])
        assert len(events[0].rows) == engine.plan.layout.prefill_rows  # a pass's, where known scores would be all


def test_logits_that_are_not_finite_fail_the_request(tmp_path):
    engine = engine_for(rewrite(TRUNK, tmp_path / "bad.gguf", tensors={"output_norm.weight": NANS}), n_ctx=256)
    ((events, last),) = generate_together(engine, [scoring(SHORT)])
    assert not events and isinstance(last, Failed) and "position 1 are not finite" in str(last.error)
