"""Drafting, threads, chunking, neighbours and reuse change speed, and never the reply."""

import cProfile
import errno
import pstats
import signal
from dataclasses import replace

import pytest
from support.checkpoints import CONFIGS, trunk_weights, write_checkpoint
from support.engines import GREEDY, LONG, NANS, SAMPLED, SHORT, engine_for, generate, ids
from support.files import TRUNK, rewrite

from ggtool.engine.request import ContextExceededError, Request
from ggtool.engine.sampler import Sampler
from ggtool.engine.settings import Sampling
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.metadata import u32
from ggtool.models.chooser import Adjustment
from ggtool.rewrite.quantize.job import quantize
from ggtool.text.tokenizer import Tokenizer


@pytest.mark.parametrize("sampling", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize("n_draft", range(7))
def test_tokens_and_log_probabilities_do_not_depend_on_how_they_are_made(grafted, sampling, n_draft):
    expected, _ = generate(engine_for(TRUNK), LONG, sampling)
    for n_threads, prefill_rows in ((1, 7), (2, 1), (2, 512)):
        tokens, done = generate(
            engine_for(grafted, max_draft=n_draft, n_threads=n_threads, prefill_rows=prefill_rows), LONG, sampling
        )
        assert tokens == expected
        assert (done.timings.n_accepted > 3) == (n_draft > 0)


def test_requests_that_share_passes_get_what_they_get_alone(grafted):
    requests = [
        Request(prompt, sampling, 30, n_probs=3) for prompt in (LONG, SHORT, LONG[:2]) for sampling in (GREEDY, SAMPLED)
    ]
    engine, replies = engine_for(grafted, n_slots=3, max_draft=3, prefill_rows=16), [[] for _ in requests]
    jobs = [engine.submit(request, reply.append) for request, reply in zip(requests, replies, strict=True)]
    while not all(job.is_over for job in jobs):
        engine.step()
    for request, (*tokens, done) in zip(requests, replies, strict=True):
        alone, alone_done = generate(engine_for(grafted, max_draft=3), request.prompt, request.sampling, 30)
        assert (tokens, done.timings.n_accepted) == (alone, alone_done.timings.n_accepted)
    assert {reply[-1].slot for reply in replies} == {0, 1, 2}


def test_a_reply_that_ends_inside_a_draft_leaves_no_unsent_token_behind(grafted):
    plain, drafting = engine_for(TRUNK), engine_for(grafted, max_draft=4)
    whole, _ = generate(plain, SHORT, max_tokens=24)
    for token in whole:
        tokens, done = generate(drafting, SHORT, stop=[token.text])
        assert (done.reason, done.stop_word) == ("word", token.text)
        assert "".join(t.text for t in tokens) == "".join(t.text for t in whole).partition(token.text)[0]
        follow_up = [*SHORT, *ids(tokens), 10, 65]
        continued, done = generate(drafting, follow_up, max_tokens=8)
        assert done.timings.n_prompt == 3
        cold, cold_done = generate(drafting, follow_up, max_tokens=8, cache_prompt=False)
        assert (continued, done.timings.n_accepted, cold_done.timings.n_cached) == (
            cold,
            cold_done.timings.n_accepted,
            0,
        )


def test_only_a_model_without_recurrent_state_resumes_anywhere(tmp_path):
    folder = write_checkpoint(tmp_path / "qwen3", CONFIGS["qwen3"], trunk_weights(CONFIGS["qwen3"]))
    quantize(str(folder), "F16", tmp_path / "qwen3.gguf")
    for path, n_cached in ((tmp_path / "qwen3.gguf", 20), (TRUNK, 0)):
        engine, edited = engine_for(path), [*range(20), 99, 98]
        generate(engine, list(range(30)))
        tokens, done = generate(engine, edited)
        assert (tokens, done.timings.n_cached) == (generate(engine_for(path), edited)[0], n_cached)


def test_each_way_to_end(grafted, tmp_path):
    engine = engine_for(grafted, n_ctx=40, max_draft=6)
    whole, done = generate(engine, SHORT, max_tokens=-1)
    assert (len(whole), done.reason) == (40 - len(SHORT), "context")
    for limit in (0, 1, 5):
        tokens, done = generate(engine, SHORT, max_tokens=limit)
        assert (tokens, done.reason) == (whole[:limit], "limit")
    with pytest.raises(ContextExceededError):
        generate(engine, LONG[:40])

    end = whole[4].id
    engine = engine_for(rewrite(grafted, tmp_path / "eos.gguf", {"tokenizer.ggml.eos_token_id": u32(end)}), max_draft=6)
    tokens, done = generate(engine, SHORT)
    assert (ids(tokens), tokens[-1].text, done.reason) == (ids(whole)[: ids(whole).index(end) + 1], "", "eos")
    assert end not in ids(generate(engine, SHORT, replace(GREEDY, ignore_eos=True))[0])


def test_a_cancelled_request_frees_its_slot_during_prefill(grafted):
    engine, events = engine_for(grafted, prefill_rows=8), []
    job = engine.submit(Request(LONG, GREEDY), events.append)
    engine.step()
    job.cancel()
    tokens, done = generate(engine, LONG)
    assert (events, done.timings.n_cached, tokens) == ([], 8, generate(engine_for(TRUNK), LONG)[0])


def test_nans_fail_the_request_in_the_trunk_and_cost_only_drafts_in_the_head(grafted, tmp_path):
    with pytest.raises(GgtoolError, match="not finite"):
        generate(engine_for(rewrite(grafted, tmp_path / "trunk.gguf", tensors={"blk.1.attn_norm.weight": NANS})), SHORT)
    tokens, done = generate(
        engine_for(rewrite(grafted, tmp_path / "head.gguf", tensors={"blk.4.attn_norm.weight": NANS})), SHORT
    )
    assert (tokens, done.timings.n_drafted) == (generate(engine_for(TRUNK), SHORT)[0], 0)


def test_penalties_count_the_recent_window_along_a_draft():
    sampling = Sampling(
        repeat_last_n=4, repeat_penalty=2, presence_penalty=1, frequency_penalty=10, logit_bias={5: 3, 9: 4}
    )
    rule = Sampler(sampling, Tokenizer(read_gguf(TRUNK).metadata)).rule([1, 2, 5, 6], [5, 7])
    assert rule.position == 6
    assert sorted(rule.adjustments.tolist()) == [(5, 3, 2, 21), (6, 0, 2, 11), (7, 0, 2, 11), Adjustment(9, 4)]


@pytest.mark.parametrize("penalty", [0, 1])
def test_a_round_runs_no_more_python_for_many_biases_than_for_one(penalty):
    def count_calls(n_biases):
        sampling = Sampling(temperature=0, presence_penalty=penalty, logit_bias=dict.fromkeys(range(n_biases), 0.0))
        job = engine.submit(Request(SHORT, sampling, 6, cache_prompt=False), lambda event: None)
        engine.step()
        with cProfile.Profile() as profile:
            while not job.is_over:
                engine.step()
        return pstats.Stats(profile).total_calls

    engine = engine_for(TRUNK)
    n_for_one = count_calls(1)
    assert count_calls(500) < n_for_one + 200


def test_seeds_differ_and_an_unset_one_is_reported():
    engine = engine_for(TRUNK)
    first, done = generate(engine, SHORT, Sampling())
    assert generate(engine, SHORT, Sampling(seed=done.seed))[0] == first
    assert generate(engine, SHORT, Sampling(seed=1))[0] != generate(engine, SHORT, Sampling(seed=2))[0]


@pytest.mark.parametrize(
    ("text", "breakers", "expected"),
    [
        (b"abcxbcyabc", [], {"x": 6, "y": 2}),
        (b"a:bcxa:bc", [":"], {"x": 2}),
        (b"--bcx--bc", ["--"], {"x": 2}),
        (b"ab:ab", [":"], {}),
        (b"axa", [], {}),
    ],
)
def test_dry_charges_a_token_for_the_repeat_that_it_would_lengthen(text, breakers, expected):
    sampling = Sampling(dry_multiplier=2, dry_base=3, dry_sequence_breakers=breakers)
    rule = Sampler(sampling, Tokenizer(read_gguf(TRUNK).metadata)).rule(list(text[:-1]), list(text[-1:]))
    assert {chr(change["token"]): change["penalty"] for change in rule.adjustments} == pytest.approx(expected)


def test_ctrl_c_in_a_call_leaves_it_to_be_failed():
    engine = engine_for(TRUNK)
    future = engine.call(lambda: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        engine.step()
    engine.abort(GgtoolError("stopping"))
    assert str(future.exception(0)) == "stopping"
    with pytest.raises(GgtoolError, match="stopping"):
        engine.call(print)


def test_a_full_disk_fails_the_request_that_needs_it(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    engine = engine_for(TRUNK, n_ctx=1024, kv_vram_cells=256, prefill_rows=16)
    monkeypatch.setattr("ggtool.system.reserve_space", refuse)
    with pytest.raises(GgtoolError, match=r"cannot grow on the disk of .*No space left"):
        generate(engine, [1] * 300)
    assert generate(engine, [2] * 20, max_tokens=2)[1].reason == "limit"
