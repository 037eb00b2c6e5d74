"""CUDA's variants give the same bits, and a card times them once."""

import itertools

import numpy as np
import pytest
from support.backends import card, count, flagship, open_backend, relative_error, same_bits
from support.engines import SHORT, engine_for, generate
from support.products import int8_exact, multiply, product, random_matrix, run

from ggtool import system
from ggtool.backends import ops
from ggtool.backends.base import TIMED_WIDTHS
from ggtool.backends.gpu import tuning
from ggtool.backends.gpu.device import FailedCheckError
from ggtool.backends.gpu.lowering.context import Variants
from ggtool.engine import loading
from ggtool.engine.build.assembly import assemble, lay_out
from ggtool.engine.settings import EngineSettings
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.tensors import PTQ1_0, Q2_0, Q4_0, Q8_0

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kind", [PTQ1_0, Q2_0, Q4_0, Q8_0], ids=lambda kind: kind.name)
def test_every_variant_of_a_product_gives_the_same_bits_at_every_width(kind, tmp_path):
    gate, up = (random_matrix(tmp_path, kind, 70, 6 * 512, seed) for seed in (0, 1))
    x = int8_exact(65, 6 * 512)

    def compute(n_rows, option):
        backend, program = open_backend("cuda"), []
        backend.variants.default = option
        first, rows = product(backend, program, gate, x[:n_rows]), count(backend, n_rows)
        outs = [backend.buffer((n_rows, 70)) for _ in range(2)]
        program += [
            ops.MatMul(rows, (first,), (outs[0],)),
            ops.SwiGlu(rows, first, ops.Product(first.x, backend.matrix(up)), outs[1]),
        ]
        return np.hstack([run(backend, program, outs[0]), backend.read(outs[1], n_rows)])

    whole = compute(65, 0)
    assert relative_error(whole[:, :70], multiply(open_backend("reference"), gate, x)) < 2e-6
    for n_rows, option in [(65, 1), *itertools.product([20], range(2)), *itertools.product([3], range(4))]:
        assert same_bits(compute(n_rows, option), whole[:n_rows]), (n_rows, option)


@pytest.fixture
def tuned(grafted, monkeypatch, tmp_path):
    """Starts an engine, by whose clock one option is the fastest. Returns it, and the passes that were timed."""
    monkeypatch.setenv("GGTOOL_CACHE", str(tmp_path))
    monkeypatch.setattr("ggtool.backends.gpu.backend.MIN_TUNED_BYTES", 0)

    def start():
        timed = []

        def seconds(run):
            timed.append(run)
            return 0.9 if run.args[0].recorder.backend.variants.chosen.get("MiB prefetched") == 1 else 1

        monkeypatch.setattr(tuning, "_seconds", lambda run: seconds(run) if hasattr(run.args[0], "recorder") else 1)
        return engine_for(grafted, backend="cuda", n_ctx=24), timed

    return start


def test_variants_are_timed_at_the_first_start_only(tuned, grafted):
    engine, timed = tuned()
    chosen = engine.backend.variants.chosen
    if engine.backend.device.info.overlaps_launches:
        pytest.skip("this card does not prefetch")
    assert len(timed) > len(chosen) > 1 and {name for name in chosen if chosen[name]} == {"MiB prefetched"}
    again, timed = tuned()
    assert (again.backend.variants.chosen, timed) == (chosen, [])
    expected = generate(again, SHORT[:5], max_tokens=4)[0]
    (path,) = (system.cache_folder() / "kernels").glob("variants-*")
    path.write_text('{"MiB prefetched": "damaged"')
    mended, timed = tuned()
    assert mended.backend.variants.chosen == chosen and timed
    # The passes that were timed leave nothing behind.
    assert generate(mended, SHORT[:5], max_tokens=4)[0] == expected


@pytest.mark.parametrize("arch", [89, 90])
def test_the_timed_widths_meet_every_choice_of_the_27b(arch, monkeypatch):
    def choices_at(widths):
        names = set()
        monkeypatch.setattr(Variants, "pick", lambda _, name, options: names.add(name) or options[0])
        for program, width in itertools.product(flagship("cuda").programs, widths):
            program.steps_at(card(arch), width)
        return names

    timed = choices_at(TIMED_WIDTHS)
    assert timed >= choices_at((1, 2, 8, 16, 192, 512)) and any(name.startswith("warps for 16 rows") for name in timed)


def test_a_timed_pass_gives_the_same_bytes_each_time(grafted):
    backend = open_backend("cpu")
    models = assemble(file := read_gguf(grafted), backend, lay_out(file, EngineSettings(n_ctx=128), is_gpu=True))
    backend.load()
    passes = list(loading._typical_passes(models))
    assert len(passes) == 2 * len(TIMED_WIDTHS) and all(run() == run() for run in passes)


def test_variants_that_disagree_fail_the_start_up_check(monkeypatch, tmp_path):
    monkeypatch.setenv("GGTOOL_CACHE", str(tmp_path))
    monkeypatch.setattr("ggtool.backends.gpu.backend.MIN_TUNED_BYTES", 0)
    backend = open_backend("cuda")
    with pytest.raises(FailedCheckError, match=r"computes wrongly: two variants of a kernel disagree \(tile\)"):
        backend.warm_up([lambda: backend.variants.pick("tile", [b"right", b"wrong"])])
