"""Every drafter and chain leaves the text alone, and each does its own job."""

import logging
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import pytest
from support.backends import GPUS
from support.chats import RowByRow
from support.engines import (
    DFLASH2,
    GREEDY,
    LONG,
    NANS,
    SAMPLED,
    SHORT,
    engine_for,
    generate,
    generate_together,
    ids,
    record_passes,
)
from support.files import TRUNK, float_tensor, rewrite

from ggtool.backends import extents
from ggtool.engine.drafting.acceptance import AdaptiveLength
from ggtool.engine.request import Request
from ggtool.errors import GgtoolError, RequestError
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.metadata import Value, ValueType, f32, u32
from ggtool.formats.tensors import F16, Q4_0, Q8_0

CHAINS = [
    ("draft-mtp", None),
    ("draft-mtp-adaptive", None),
    ("draft-dflash", "dflash2"),
    ("draft-dflash", "dflash"),
    ("draft-simple", "cousin"),
    ("ngram-mod", None),
    ("ngram-mod,draft-dflash", "dflash2"),
    ("ngram-mod,draft-mtp", None),
    ("draft-simple,draft-mtp,ngram-mod", "cousin"),
    ("auto", None),
    ("auto", "dflash2"),
    ("auto", "cousin"),
]
every_chain = pytest.mark.parametrize(("spec_type", "draft"), CHAINS)
REQUESTS = [
    Request(prompt, sampling, n_tokens, n_probs=3)
    for prompt, sampling, n_tokens in (
        (LONG, GREEDY, 60),
        (SHORT, SAMPLED, 60),
        (SHORT, GREEDY, 45),
        (LONG[:99], SAMPLED, 30),
    )
]


@cache
def undrafted():
    return [list(engine_for(TRUNK).generate(request))[:-1] for request in REQUESTS]


@every_chain
@pytest.mark.parametrize("max_draft", [1, 5, 32])
def test_the_text_is_the_same_alone_and_beside_three_others(grafted, draft_files, spec_type, draft, max_draft):
    settings = {"spec_type": spec_type, "max_draft": max_draft, "min_copy_match": 2, "n_slots": 4, "prefill_rows": 50}
    engine = engine_for(grafted, draft_files[draft], **settings)
    together = generate_together(engine, REQUESTS)
    alone = [generate_together(engine, [replace(request, cache_prompt=False)])[0] for request in REQUESTS[:2]]
    assert [tokens for tokens, _ in together + alone] == undrafted() + undrafted()[:2]
    for replies in (together,) if spec_type == "auto" else (together, alone):  # the clock may later tell auto to stop
        assert sum(done.timings.n_drafted for _, done in replies) > 0
        assert spec_type == "auto" or sum(done.timings.n_accepted for _, done in replies) > 0


@pytest.mark.parametrize("backend", GPUS)
def test_the_text_is_the_same_on_a_gpu(grafted, draft_files, backend):
    requests = [replace(request, prompt=request.prompt[:20], max_tokens=10) for request in REQUESTS[:2]]
    expected = [tokens for tokens, _ in generate_together(engine_for(TRUNK, backend=backend, n_ctx=64), requests)]
    for spec_type, draft in (("ngram-mod,draft-dflash", "dflash2"), ("draft-simple,draft-mtp", "cousin")):
        settings = {"spec_type": spec_type, "max_draft": 3, "n_slots": 2, "n_ctx": 128, "draft_p_min": 0.3}
        replies = generate_together(engine_for(grafted, draft_files[draft], backend, **settings), requests)
        assert [tokens for tokens, _ in replies] == expected
        assert sum(done.timings.n_accepted for _, done in replies) > 0


def read_deep_prompt(engine, prompt):
    """Reading it all would take a minute. So the cache between its start and its end repeats the start."""
    start_pass, memory = engine.trunk.start, engine.trunk.memory
    skipped = range(512, len(prompt) // 512 * 512)

    def skim(spans):
        if spans[0].position < skipped.stop <= spans[0].positions.stop:
            first = extents.save(memory.past(0, range(512)))
            for start in skipped[::512]:
                extents.restore(memory.past(0, range(start, start + 512)), first)
        if spans[0].position not in skipped:
            start_pass(spans)

    with mock.patch.object(engine.trunk, "start", skim):
        generate(engine, prompt, max_tokens=0)


def test_the_text_is_the_same_past_32768_positions(grafted, draft_files, tmp_path):
    """The prompt is read once. Each engine restores it, and its reply crosses the mark."""
    prompt, settings = (LONG * 110)[:32_740], {"n_ctx": 33_000, "key_type": "q8_0", "value_type": "q8_0"}
    prompt[1024:2048] = [each for token in range(512) for each in (prompt[-1], token)]  # any reply starts with a copy
    plain = engine_for(TRUNK, **settings)
    read_deep_prompt(plain, prompt[:-64])
    plain.save_slot(0, tmp_path / "deep")
    expected = [generate(plain, prompt, sampling, 40)[0] for sampling in (GREEDY, SAMPLED)]
    for spec_type, draft in CHAINS:
        engine = engine_for(
            grafted, draft_files[draft], spec_type=spec_type, ingest_tail=64, min_copy_match=2, **settings
        )
        engine.restore_slot(0, tmp_path / "deep")
        replies = [generate(engine, prompt, sampling, 40) for sampling in (GREEDY, SAMPLED)]
        assert [tokens for tokens, _ in replies] == expected, spec_type
        assert sum(done.timings.n_drafted for _, done in replies) > 0


def test_four_slots_with_unequal_drafts_take_one_pass_a_round(grafted):
    engine = engine_for(
        grafted, spec_type="ngram-mod,draft-mtp", min_copy_match=3, n_slots=4, width_band=64, prefill_rows=512
    )
    jobs = [engine.submit(replace(request, max_tokens=2000), lambda _: None) for request in REQUESTS]
    while not all(job.is_decoding for job in jobs):
        engine.step()
    passes, n_passes, n_rounds = (
        record_passes(engine.trunk),
        engine.status().n_passes,
        [j.timings.n_rounds for j in jobs],
    )
    for _ in range(30):
        engine.step()
    assert engine.status().n_passes - n_passes == len(passes) == 30
    assert [job.timings.n_rounds - before for job, before in zip(jobs, n_rounds, strict=True)] == [30] * 4
    assert sum(len({len(span.tokens) for span in spans}) > 1 for spans in passes) > 5


def test_the_band_bounds_a_shared_pass_and_not_a_lone_one(grafted):
    engine = engine_for(grafted, max_draft=8, n_slots=4, width_band=7, prefill_rows=16)
    passes = record_passes(engine.trunk)
    generate_together(engine, REQUESTS)
    widths = [
        (len(spans), sum(span.n_outputs for span in spans if span.position >= 300 or span.n_tentative))
        for spans in passes
    ]
    assert max(width for n_slots, width in widths if n_slots > 1) == 7
    assert max(width for n_slots, width in widths if n_slots == 1) == 9
    # The long prompt was fed in chunks, between the others' rounds.
    assert sum(any(s.n_tentative for s in spans) and any(not s.n_outputs for s in spans) for spans in passes) > 10


def test_a_recurrent_draft_model_undoes_its_passes(draft_files):
    """Each draft is what that model writes by itself from there."""
    engine, alone = (
        engine_for(TRUNK, draft_files["cousin"], spec_type="draft-simple", max_draft=4),
        engine_for(draft_files["cousin"]),
    )
    passes = record_passes(engine.trunk)
    tokens, done = generate(engine, SHORT, max_tokens=40)
    assert 5 < done.timings.n_accepted < done.timings.n_drafted
    for (span,) in (spans for spans in passes if spans[0].n_tentative):
        context = [*SHORT, *ids(tokens)][: span.position + 1]
        assert ids(generate(alone, context, max_tokens=span.n_tentative)[0]) == span.tokens[1:]


@pytest.mark.parametrize(("mode", "always"), [("coupled", True), ("probabilistic", True), ("greedy", False)])
def test_a_model_accepts_its_own_sampled_drafts(mode, always):
    engine = engine_for(TRUNK, TRUNK, spec_type="draft-simple", draft_sampling=mode)
    timings = generate(engine, SHORT, replace(SAMPLED, top_k=10, logit_bias={}, repeat_penalty=1, frequency_penalty=0))[
        1
    ].timings
    assert (timings.n_accepted == timings.n_drafted > 30) == always


class Script(RowByRow):
    """A constraint that allows only lower-case letters, or forces `text`."""

    def __init__(self, text=None, fails_at=None):
        self.text, self.fails_at, self.n_accepted = text, fails_at, 0

    def mask(self, draft):
        position = self.n_accepted + len(draft)
        assert all(self._allows(self.n_accepted + index, token) for index, token in enumerate(draft))
        if position == self.fails_at:
            raise RequestError("grammar", "too deep")
        return np.packbits([self._allows(position, token) for token in range(512)], bitorder="little").view(np.uint32)

    def _allows(self, position, token):
        return token == self.text[position] if self.text else 97 <= token <= 122

    def accept(self, token):
        assert self._allows(self.n_accepted, token)
        self.n_accepted += 1


def test_copying_continues_the_longest_match_for_32_tokens_whatever_the_draft_length():
    passage = list(range(100, 160))
    prompt = [*passage, 1, *passage[5:8], 2, 3, *passage[:7]]
    engine = engine_for(TRUNK, spec_type="ngram-mod", max_draft=1)
    passes = record_passes(engine.trunk)
    tokens, done = generate(engine, prompt, max_tokens=53, constraint=Script(passage[7:]))
    assert ids(tokens) == passage[7:]
    assert [span.tokens for (span,) in passes[-2:]] == [passage[7:40], passage[40:59]]
    assert (done.timings.n_accepted, done.timings.n_drafted) == (50, 50)


@every_chain
def test_masks_are_exact_at_each_row(grafted, draft_files, spec_type, draft):
    engine = engine_for(grafted, draft_files[draft], spec_type=spec_type, min_copy_match=1)
    for sampling in (GREEDY, SAMPLED):
        expected, _ = generate(engine_for(TRUNK), SHORT, sampling, 24, constraint=Script())
        assert generate(engine, SHORT, sampling, 24, constraint=Script())[0] == expected


def test_a_failing_constraint_ends_only_its_own_request(grafted):
    requests = [replace(REQUESTS[1], constraint=Script(fails_at=5)), REQUESTS[1]]
    (_, failed), (tokens, _) = generate_together(engine_for(grafted, n_slots=2), requests)
    assert (failed.error.field, tokens) == ("grammar", undrafted()[1])
    with pytest.raises(RequestError, match="bans every token that the grammar allows"):
        generate(engine_for(TRUNK), SHORT, replace(GREEDY, logit_bias={65: -np.inf}), constraint=Script([65]))


def test_a_draft_is_cut_where_its_penalties_no_longer_fit(grafted):
    engine = engine_for(grafted, max_draft=8)
    engine.trunk.chooser.max_slot_adjustments = 100
    tokens, done = generate(engine, SHORT, SAMPLED, 60)
    assert tokens == undrafted()[1] and 0 < done.timings.n_drafted < 5 * done.timings.n_rounds


@pytest.mark.parametrize(
    ("spec_type", "draft", "cuts_sampled"),
    [("draft-mtp", None, False), ("draft-dflash", "dflash2", False), ("draft-simple", "cousin", True)],
)
def test_p_min_cuts_greedy_drafts_and_those_of_a_small_model(grafted, draft_files, spec_type, draft, cuts_sampled):
    def n_drafted(sampling, **settings):
        engine = engine_for(grafted, draft_files[draft], spec_type=spec_type, max_draft=4, **settings)
        return generate(engine, SHORT, sampling)[1].timings.n_drafted

    assert n_drafted(GREEDY, draft_p_min=0.6) < n_drafted(GREEDY)
    assert n_drafted(SAMPLED, draft_p_min=0.6, draft_sampling="greedy") < n_drafted(SAMPLED, draft_sampling="greedy")
    assert (n_drafted(SAMPLED, draft_p_min=0.6) != n_drafted(SAMPLED)) == cuts_sampled


@pytest.mark.parametrize(("spec_type", "draft"), [CHAINS[0], CHAINS[2], CHAINS[4]])
def test_a_drafter_reads_only_the_tail_and_stops_at_its_depth(grafted, draft_files, spec_type, draft, caplog):
    engine = engine_for(
        grafted, draft_files[draft], spec_type=spec_type, ingest_tail=100, draft_depth_max=330, prefill_rows=64
    )
    models, passes, copied = engine.models, record_passes(engine.trunk), []
    owner, name = (
        (models.head, "remember")
        if models.head
        else (engine.trunk.taps, "select")
        if models.dflash
        else (models.small, "run")
    )
    original = getattr(owner, name)
    setattr(owner, name, lambda rows, *rest: copied.append(rows) or original(rows, *rest))
    job = engine.submit(REQUESTS[0], (events := []).append)
    with caplog.at_level(logging.INFO):
        while not job.is_decoding:
            engine.step()
        assert sum(len(rows[0].tokens) if models.small else len(rows) for rows in copied) == 100
        while not job.is_over:
            engine.step()
    assert events[:-1] == undrafted()[0] and job.timings.n_accepted > 3
    assert all((span.n_tentative > 0) == (span.position < 330) for (span,) in passes if span.position >= 300)
    assert caplog.text.count("drafting stops at position 330") == 1


def test_the_drafters_cache_types_follow_the_trunks_unless_given(grafted):
    for settings, expected in (
        ({}, (Q8_0, Q8_0)),
        ({"draft_key_type": "f16", "draft_value_type": "q4_0"}, (F16, Q4_0)),
    ):
        engine = engine_for(
            grafted, DFLASH2, spec_type="draft-mtp,draft-dflash", key_type="q8_0", value_type="q8_0", **settings
        )
        caches = [*engine.models.head.memory.caches, *engine.models.dflash.memory.caches]
        assert {(cache.shape.key_type, cache.shape.value_type) for cache in caches} == {expected}
        assert engine.trunk.memory.caches[0].shape.key_type == Q8_0


@pytest.mark.parametrize(
    ("spec_type", "draft", "part"), [(*CHAINS[0], "head"), (*CHAINS[2], "dflash"), (*CHAINS[4], "small")]
)
def test_a_failed_draft_pass_costs_only_that_round_its_draft(grafted, draft_files, spec_type, draft, part):
    engine = engine_for(grafted, draft_files[draft], spec_type=spec_type, max_draft=3)
    model, passes, calls = getattr(engine.models, part), record_passes(engine.trunk), []
    run = model.run

    def failing(spans, rules):
        calls.extend(rules[:1])
        if len(calls) in (5, 6) and rules:
            raise GgtoolError("out of resources")
        return run(spans, rules)

    model.run = failing
    tokens, done = generate(engine, LONG, max_tokens=60)
    assert tokens == undrafted()[0] and done.timings.n_accepted > 10
    assert sum(not span.n_tentative for (span,) in passes[:-1] if span.position >= 300) == 2


def test_the_next_in_a_chain_steps_in_for_a_drafter_with_nothing(grafted, tmp_path, caplog):
    broken = rewrite(DFLASH2, tmp_path / "nan.gguf", tensors={"output_norm.weight": NANS})
    chained = engine_for(grafted, broken, spec_type="draft-dflash,draft-mtp", max_draft=2)
    (tokens, done), (expected, alone) = (
        generate(each, LONG, max_tokens=120) for each in (chained, engine_for(grafted))
    )
    assert (tokens, done.timings.n_accepted) == (expected, alone.timings.n_accepted)
    assert caplog.text.count("draft-dflash: acceptance is near zero") == 1 and "draft-mtp" not in caplog.text


def test_the_adaptive_counters():
    counters, lengths = AdaptiveLength(3, 7), []
    for _ in range(30):
        counters.add(counters.length, counters.length)
        lengths.append(counters.length)
    assert lengths == [3] * 9 + [4] * 6 + [5] * 3 + [6] * 2 + [7] * 10
    lengths = []
    for _ in range(25):
        counters.add(counters.length, 0)
        lengths.append(counters.length)
    assert lengths == [7] * 4 + [6] * 5 + [5] * 5 + [4] * 5 + [3] * 6


def test_adaptive_drafts_grow_while_they_are_accepted(grafted):
    engine = engine_for(grafted, spec_type="draft-mtp-adaptive", min_adaptive_draft=1)
    passes = record_passes(engine.trunk)
    generate(engine, SHORT, max_tokens=260, constraint=Script([65] * 280))
    lengths = [span.n_tentative for (span,) in passes if span.n_tentative]
    assert lengths[:7] == [1, 1, 2, 2, 2, 2, 3] and max(lengths) == 12


@pytest.mark.parametrize(
    ("spec_type", "changes", "message"),
    [
        ("draft-dflash", None, "needs a file to draft with: pass -md"),
        ("draft-mtp", None, "no MTP head"),
        ("draft-simple", {}, "drafts as --spec-type draft-dflash"),
        (
            "auto",
            {"keys": {"tokenizer.ggml.tokens": Value.array(ValueType.STRING, ["a"] * 512)}},
            "vocabularies differ",
        ),
        ("auto", {"keys": {"dflash.target_layers": Value.array(ValueType.I32, [1, 2, 9])}}, "has 4 layers"),
        ("auto", {"keys": {"tokenizer.ggml.mask_token_id": u32(512)}}, "mask token"),
        ("auto", {"keys": {"dflash.logit_scale": f32(2)}}, "logit_scale: this variant"),
        ("auto", {"keys": {"dflash.selector_top_k": u32(0)}}, "selector_top_k is 0"),
        ("auto", {"tensors": {"markov_w1.weight": float_tensor("", np.zeros(512))}}, "markov_w1.weight has no place"),
        ("auto", {"tensors": {"blk.1.attn_v.weight": None}}, "attn_v.weight is missing"),
    ],
)
def test_a_drafter_that_cannot_work_is_refused(tmp_path, spec_type, changes, message):
    draft = None if changes is None else rewrite(DFLASH2, tmp_path / "draft.gguf", **changes)
    with pytest.raises(GgtoolError, match=message):
        engine_for(TRUNK, draft, spec_type=spec_type)


def test_a_dflash_file_may_have_its_own_tables(tmp_path):
    """Unrotated, and here the trunk's own, so the drafts stay about as good."""
    from ggtool.weights.codecs import read_floats
    from ggtool.weights.hadamard import hadamard
    from ggtool.weights.rotation import read_rotation

    trunk = read_gguf(TRUNK)
    signs = np.array(read_rotation(trunk).signs[256])
    tables = {
        n: float_tensor("", hadamard(read_floats(trunk.tensors[n]), 256) * signs)
        for n in ("token_embd.weight", "output.weight")
    }
    borrowing, own = (
        generate(engine_for(TRUNK, path, "reference", spec_type="draft-dflash"), SHORT, max_tokens=16)[1].timings
        for path in (DFLASH2, rewrite(DFLASH2, tmp_path / "own.gguf", tensors=tables))
    )
    assert own.n_accepted == borrowing.n_accepted > 0
