"""Sampled drafts keep the model's distribution."""

import math
from collections import Counter
from dataclasses import replace

import pytest
from support.engines import SHORT, engine_for, generate, ids
from support.files import TRUNK

from ggtool.engine.request import Request
from ggtool.engine.run import round as rounds
from ggtool.engine.settings import Sampling

SAMPLING = Sampling(temperature=1.5, top_k=3, top_p=1, min_p=0)
CRITICAL = 54.05  # 26 degrees of freedom, p = 0.001


@pytest.fixture(scope="module")
def expected():
    """The probability of each reply of three tokens, from the logits without drafts."""
    engine, replies = engine_for(TRUNK), {(): 1.0}
    for _ in range(3):
        shorter, replies = replies, {}
        for reply, probability in shorter.items():
            (token,), _ = generate(engine, [*SHORT, *reply], max_tokens=1)
            weights = {token: math.exp(logprob / SAMPLING.temperature) for token, logprob in token.top}
            replies |= {(*reply, token): probability * w / sum(weights.values()) for token, w in weights.items()}
    return replies


def chi_square(engine, expected, n):
    """The second and third tokens are verdicts on drafts."""
    replies = [generate(engine, SHORT, replace(SAMPLING, seed=seed), 4) for seed in range(n)]
    counts = Counter(tuple(ids(tokens[:3])) for tokens, _ in replies)
    assert counts.keys() <= expected.keys() and sum(done.timings.n_accepted for _, done in replies) > n / 4
    return sum((counts[reply] - n * p) ** 2 / (n * p) for reply, p in expected.items())


@pytest.mark.parametrize(
    ("mode", "spec_type", "draft"),
    [
        ("coupled", "draft-mtp", None),
        ("probabilistic", "draft-mtp", None),
        ("probabilistic", "draft-dflash", "dflash2"),
    ],
)
def test_the_distribution_holds_and_a_wrong_rule_is_caught(
    grafted, draft_files, expected, monkeypatch, mode, spec_type, draft
):
    engine = engine_for(grafted, draft_files[draft], spec_type=spec_type, draft_sampling=mode, n_threads=1)
    assert chi_square(engine, expected, 600) < CRITICAL

    def keep_whatever_is_possible(job, draft, _, max_adjustments, right=rounds._verify_rules):
        return right(job, draft, [[(token, 1e-9)] for token in draft], max_adjustments)

    monkeypatch.setattr(rounds, "_verify_rules", keep_whatever_is_possible)
    assert chi_square(engine, expected, 600) > CRITICAL


def test_a_sampled_end_token_is_judged_though_it_gets_no_row():
    engine = engine_for(TRUNK)
    job = engine.submit(Request(SHORT, SAMPLING), lambda _: None)
    proposals = [[(65, 0.5)], [(508, 0.5)]]
    rules = rounds._verify_rules(job, rounds._open_part(job, rounds.Draft([65, 508])), proposals, 99)
    assert [rule.proposal for rule in rules] == proposals
