"""The warning that decoding has fallen far behind the start. The times are made up."""

from types import SimpleNamespace

import pytest
from support.engines import SHORT, engine_for, generate
from support.files import TRUNK

from ggtool import system
from ggtool.engine import engine as engines
from ggtool.engine.run.slowdown import SlowdownWatch, time_narrow_pass
from ggtool.models.batch import Capacity


def warnings_after(caplog, passes):
    """The start took 10 ms, and a full window has as many bytes as the weights."""
    ledger = {"weights": 1000, "kv": 500, "slow_kv": 500}
    recorder = SimpleNamespace(capacity=Capacity(1000, vram_cells=500), backend=SimpleNamespace(ledger=ledger))
    watch = SlowdownWatch(SimpleNamespace(recorder=recorder), 0.010)
    for depth, n_rows, ms in passes:
        watch.note([SimpleNamespace(consumed=range(depth))], n_rows, ms / 1000)
    return caplog.messages


@pytest.mark.parametrize(
    ("depth", "is_windows", "cause"),
    [
        (900, True, "past 500 are in the KV cache's slow tier"),
        (90, True, "paging VRAM"),
        (90, False, "another program"),
    ],
)
def test_the_likely_cause_is_named_once(monkeypatch, caplog, depth, is_windows, cause):
    monkeypatch.setattr(system, "pages_vram", lambda: is_windows)
    (warning,) = warnings_after(caplog, ([(depth, 4, 100)] * 70 + [(depth, 4, 10)]) * 2)
    assert warning.startswith("a decoding step takes 100 ms, against 10 ms at the start") and cause in warning


def test_depth_wide_passes_and_hiccups_are_no_slowdown(caplog):
    hiccups = ([(90, 1, 100)] * 20 + [(90, 1, 10)]) * 9
    assert not warnings_after(caplog, [(490, 4, 40)] * 99 + [(90, 32, 100)] * 99 + hiccups)


def test_an_engine_watches_its_own_rounds(monkeypatch, caplog):
    engine = engine_for(TRUNK)
    monkeypatch.setattr(engines, "time_narrow_pass", lambda trunk: time_narrow_pass(trunk) / 1e9)
    engine.watch_for_slowdown()
    generate(engine, SHORT, max_tokens=70)
    assert caplog.text.count("a decoding step takes") == 1
