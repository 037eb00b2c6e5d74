"""On CUDA, a drafter's matrices are converted to the types of the matrix units, once."""

import pytest
from support.backends import card, relative_error
from support.engines import DFLASH2, SHORT, engine_for, generate
from support.files import TRUNK
from support.flagship import write_flagship_header
from support.flagship_drafter import write_drafter

from ggtool.backends.gpu.backend import GpuBackend
from ggtool.backends.gpu.drafter_types import for_matrix_units
from ggtool.engine.build.assembly import assemble, lay_out
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.tensors import Q4_0, Q4_K, Q8_0
from ggtool.recipe.files import resolve_settings
from ggtool.resolve.files import find_files
from ggtool.resolve.preparation import run_steps, with_repacking
from ggtool.rewrite.encoding import Encoder
from ggtool.rewrite.quantize.job import quantize
from ggtool.store.contents import list_cache
from ggtool.weights.codecs import read_floats
from ggtool.weights.dflash import SELECTOR_TABLES


@pytest.fixture
def drafter(tmp_path, monkeypatch):
    monkeypatch.setenv("GGTOOL_CACHE", str(tmp_path / "cache"))
    quantize(str(DFLASH2), "Q4_K_M", tmp_path / "drafter.gguf")
    return tmp_path / "drafter.gguf"


def test_four_bits_stay_four_and_more_become_eight(drafter):
    stored = read_gguf(drafter)
    for name, tensor in for_matrix_units(stored).tensors.items():
        source = stored.tensors[name]
        if len(tensor.shape) != 2 or name in SELECTOR_TABLES:
            assert tensor == source
            continue
        assert tensor.type == (Q4_0 if source.type == Q4_K else Q8_0)
        # Rounding normal weights costs about 8% in Q4_0, and 0.5% in Q8_0.
        error = relative_error(read_floats(tensor, range(16, 48)), read_floats(source)[16:48])
        assert error < (0.1 if tensor.type == Q4_0 else 0.01)


@pytest.mark.gpu
def test_the_conversion_is_kept_for_cuda_alone_and_a_start_repeats_none_of_it(drafter, monkeypatch):
    def steps_for(backend):
        return with_repacking(
            find_files(resolve_settings(None, {"model": str(TRUNK), "model_draft": str(drafter)})), backend
        )

    def reply():
        tokens, done = generate(
            engine_for(TRUNK, drafter, "cuda", spec_type="draft-dflash", n_ctx=64), SHORT[:13], max_tokens=8
        )
        return tokens, done.timings.n_accepted

    assert not steps_for("cpu").steps and not steps_for("opencl").steps
    converted_now, (step,) = reply(), steps_for("cuda").steps
    run_steps(steps_for("cuda"))
    (entry,) = list_cache()
    assert "drafter.gguf" in entry.source and 0 <= entry.bytes - step.n_bytes < 9999 and not steps_for("cuda").steps
    monkeypatch.delattr(Encoder, "tensors")
    assert reply() == converted_now and converted_now[1] > 0


@pytest.mark.parametrize("type_name", ["Q4_K_M", "BF16"])
def test_the_27bs_drafter_is_counted_as_converted_and_runs_on_matrix_units(tmp_path, type_name):
    model = read_gguf(write_flagship_header(tmp_path / "27b.gguf"), header_only=True)
    drafter = read_gguf(write_drafter(tmp_path / "drafter.gguf", short_vocabulary=True, type_name=type_name))
    drafter.path.unlink()  # the plan has only headers
    backend, settings = GpuBackend("cuda"), resolve_settings("12gb-262k", {"spec_type": "draft-dflash"}).engine()
    assemble(model, backend, lay_out(model, settings, True, drafter))
    in_vram = [tensor for name, tensor in for_matrix_units(drafter).tensors.items() if name not in SELECTOR_TABLES]
    assert backend.ledger["head"] == pytest.approx(sum(tensor.n_bytes for tensor in in_vram), rel=0.001)
    kernels = {launch.kernel for program in backend.programs for launch in program.launches(card(89))}
    assert {kernel for kernel in kernels if "mat_mul" in kernel} == {"mat_mul_narrow", "mat_mul_medium", "mat_mul_wide"}
