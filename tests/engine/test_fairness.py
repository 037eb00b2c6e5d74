"""Who takes part in a round, by a clock that the test moves."""

from types import SimpleNamespace

import pytest

from ggtool.engine.run import fairness


@pytest.mark.parametrize(("n_replies", "n_prompts", "expected"), [(1, 1, 0.5), (1, 3, 0.5), (3, 1, 0.5), (0, 2, 1)])
def test_prompts_leave_replies_half_of_the_time(monkeypatch, n_replies, n_prompts, expected):
    def run(chosen):
        has_prompt = not all(slot.running.is_decoding for slot in chosen)
        seconds[has_prompt] += 0.5 if has_prompt else 0.02

    seconds, kinds = [0, 0], [True] * n_replies + [False] * n_prompts
    slots, share = [SimpleNamespace(running=SimpleNamespace(is_decoding=kind)) for kind in kinds], fairness.ReplyShare()
    monkeypatch.setattr(fairness, "time", SimpleNamespace(perf_counter=lambda: sum(seconds)))
    while sum(seconds) < 60:
        share.step(slots, run)
    assert seconds[True] / sum(seconds) == pytest.approx(expected, abs=0.02)
