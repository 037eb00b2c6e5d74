"""DFlash's drafts on the device, and drafters with a short vocabulary."""

from functools import cache

import numpy as np
import pytest
from support.backends import BACKENDS, GPUS
from support.engines import (
    DFLASH2,
    GREEDY,
    LONG,
    NANS,
    SHORT,
    SHORT_VOCABULARY,
    engine_for,
    generate,
    generate_together,
    record_passes,
    write_short_dflash,
)
from support.files import TRUNK, float_tensor, rewrite

from ggtool.engine.request import Request
from ggtool.engine.settings import Sampling
from ggtool.errors import GgtoolError
from ggtool.formats.tensors import I32
from ggtool.measure.summary import summarize
from ggtool.recipe.files import resolve_settings
from ggtool.resolve.resolved import resolve
from ggtool.rewrite.quantize.job import Options, quantize

PENALIZED = Sampling(seed=3, temperature=0.7, top_k=20, top_p=0.95, logit_bias={32: 11, 101: 11}, presence_penalty=0.3)
REQUESTS = [Request(SHORT[:20], GREEDY, 12, n_probs=3), Request(LONG[:11], PENALIZED, 10, n_probs=3)]


def drafting_engine(draft, backend="cpu", **settings):
    return engine_for(TRUNK, draft, backend, **{"spec_type": "draft-dflash"} | settings)


def outcomes(engine, requests):
    replies = generate_together(engine, requests)
    return [(tokens, done.timings.n_drafted, done.timings.n_accepted) for tokens, done in replies]


@cache
def undrafted(backend):
    return [tokens for tokens, _ in generate_together(engine_for(TRUNK, backend=backend, n_ctx=64), REQUESTS)]


@pytest.mark.parametrize("draft", ["dflash2-d2t", "dflash-d2t"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_two_slots_keep_their_tokens_and_log_probabilities(draft_files, backend, draft):
    engine = drafting_engine(draft_files[draft], backend, n_slots=2, n_ctx=128, max_draft=3)
    if backend in GPUS:
        engine.models.dflash.run = None  # which would wait for the drafts
    found = outcomes(engine, REQUESTS)
    assert [tokens for tokens, _, _ in found] == undrafted(backend)
    assert sum(n_accepted for _, _, n_accepted in found) > 0


@pytest.mark.parametrize("draft", ["dflash2", "dflash2-d2t", "dflash-d2t"])
def test_queued_blocks_of_unequal_lengths_are_those_that_the_host_waits_for(draft_files, draft):
    requests = [Request(SHORT, GREEDY, 50), Request(SHORT[:9], PENALIZED, 33), Request(LONG, PENALIZED, 40)]
    queued, awaited = (drafting_engine(draft_files[draft], n_slots=3, width_band=14, prefill_rows=16) for _ in range(2))
    queued.chain.queues_drafts, queued.models.dflash.run = True, None
    found = outcomes(queued, requests)
    assert found == outcomes(awaited, requests) and sum(n_accepted for _, _, n_accepted in found) > 10


def test_coupled_blocks_are_accepted_more_often_than_greedy_ones():
    requests = [Request(SHORT, Sampling(seed=seed, temperature=2.5, top_k=8), 80) for seed in range(3)]
    coupled, greedy = (
        sum(n_accepted for _, _, n_accepted in outcomes(drafting_engine(DFLASH2, draft_sampling=mode), requests))
        for mode in ("coupled", "greedy")
    )
    assert coupled > 1.2 * greedy


def drafts_of(engine, sampling):
    passes = record_passes(engine.trunk)
    generate(engine, SHORT, sampling)
    return [span.tokens[1:] for (span,) in passes if span.n_tentative]


@pytest.mark.parametrize("sampling", [GREEDY, PENALIZED], ids=["greedy", "sampled"])
def test_an_output_in_another_order_gives_the_drafts_of_the_borrowed_one(tmp_path, sampling):
    """So the selector, the penalties and the noise all go by the target's ids, and the rotation is the file's own."""
    shuffled = write_short_dflash(DFLASH2, tmp_path / "d2t.gguf", np.random.default_rng(0).permutation(512), I32)
    assert drafts_of(drafting_engine(shuffled), sampling) == drafts_of(drafting_engine(DFLASH2), sampling)


def test_a_short_vocabulary_drafts_only_its_own_tokens(draft_files, tmp_path):
    tiny = write_short_dflash(DFLASH2, tmp_path / "tiny.gguf", [101, 32, 116])  # fewer than the selector's candidates
    whole, short, fewest = (
        {token for draft in drafts_of(drafting_engine(path), PENALIZED) for token in draft}
        for path in (DFLASH2, draft_files["dflash2-d2t"], tiny)
    )
    assert short <= set(SHORT_VOCABULARY) and not whole <= set(SHORT_VOCABULARY) and fewest <= {101, 32, 116}


def test_a_short_rotated_output_is_described_and_can_be_unrotated(draft_files, tmp_path):
    summary = summarize(draft_files["dflash2-d2t"])
    assert (summary["n_draft_vocab"], summary["rotation"]["n_matrices"]) == (len(SHORT_VOCABULARY), 1)
    quantize(str(draft_files["dflash2-d2t"]), "F32", tmp_path / "plain.gguf", options=Options(unrotate=True))
    rotated, plain = (
        outcomes(drafting_engine(path, "reference"), REQUESTS[:1])
        for path in (draft_files["dflash2-d2t"], tmp_path / "plain.gguf")
    )
    assert rotated == plain and summarize(tmp_path / "plain.gguf")["rotation"] is None


@pytest.mark.parametrize(
    ("table", "tensors", "message"),
    [
        ([5, 512, 7], {}, "d2t gives row 1 the token 512, outside the vocabulary of 512"),
        ([5, 6, -1], {}, "d2t gives row 2 the token -1, outside"),
        ([5, 6, 2**32 + 7], {}, "d2t gives row 2 the token 4294967303, outside"),
        ([5, 6, 5], {}, "d2t gives rows 0 and 2 the same token, 5"),
        ([5, 6], {}, r"d2t has shape \[2\], and output.weight has 3 rows"),
        ([[5, 6, 7]], {}, r"d2t has shape \[1, 3\]"),
        ([5, 6, 7], {"d2t": float_tensor("", np.arange(3))}, "d2t is F32, and must be I64 or I32"),
        ([5, 6, 7], {"d2t": None}, "output.weight has 3 rows for 512 tokens, and d2t is missing"),
        ([5, 6, 7], {"output.weight": None}, "d2t names the rows of output.weight, which is missing"),
    ],
)
def test_a_bad_table_is_refused_by_name(tmp_path, table, tensors, message):
    path = write_short_dflash(DFLASH2, tmp_path / "whole.gguf", [5, 6, 7], table=table)
    path = rewrite(path, tmp_path / "bad.gguf", tensors=tensors)
    with pytest.raises(GgtoolError, match=message):
        drafting_engine(path)
    with pytest.raises(GgtoolError, match=message):
        quantize(str(path), "Q8_0", tmp_path / "out.gguf")
    with pytest.raises(GgtoolError, match=message):
        resolve(resolve_settings(None, {"model": str(TRUNK), "model_draft": str(path), "backend": "cpu"}))


def test_a_queued_block_with_nothing_finite_costs_only_its_drafts(tmp_path):
    engine = drafting_engine(rewrite(DFLASH2, tmp_path / "nan.gguf", tensors={"output_norm.weight": NANS}))
    engine.chain.queues_drafts = True
    assert outcomes(engine, REQUESTS[:1]) == [(undrafted("cpu")[0], 0, 0)]
