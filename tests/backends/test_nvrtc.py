"""Every kernel through the real CUDA compiler, which needs no GPU."""

import itertools
import re
from functools import cache
from importlib import resources

import pytest
from support.backends import card, flagship, flagship_launches, require_cuda_test_extra
from support.disassembly import count, disassemble, loops_around
from support.flagship import write_flagship_header
from support.occupancy import count_resident

from ggtool import system
from ggtool.backends.gpu.backend import GpuBackend
from ggtool.backends.gpu.device import DeviceError, Source
from ggtool.backends.gpu.layouts import weight_layout
from ggtool.backends.gpu.lowering.delta_net import DeltaNetArguments
from ggtool.backends.gpu.lowering.products import ProductArguments, to_fragments
from ggtool.backends.gpu.lowering.rows import BlockConvArguments, MapArguments
from ggtool.backends.gpu.lowering.walk import WalkArguments
from ggtool.backends.ops import SwiGlu
from ggtool.engine.build.assembly import assemble, lay_out
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.tensors import BF16, F32, Q2_0, Q4_0, Q4_K, Q5_1, Q6_K, Q8_0
from ggtool.measure.gpu_profile import ReadArguments
from ggtool.recipe.files import resolve_settings

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
require_cuda_test_extra()
compiler = pytest.importorskip("ggtool.backends.cuda.compiler")

INSTRUCTIONS = {"mat_mul_narrow": "IMMA", "mat_mul_medium": "IMMA", "mat_mul_wide": "IMMA", "attention": "HMMA"}
# Each recipe with the type of its head. Bonsai 2.5's gates are F32, and Bonsai 2's BF16.
SERVED = [("12gb-262k", Q4_0, F32), ("12gb-262k-q3", Q4_0, F32), ("12gb-262k-q8", Q8_0, F32), ("16gb-262k", Q8_0, BF16)]
READ_MEMORY = Source(("read_memory.cl",), ReadArguments)
MATRIX = next(op for op in flagship("cuda").programs[0].ops if isinstance(op, SwiGlu)).up.matrix.handle
compiled = cache(compiler.compile_source)


@cache
def hot(arch):
    """What the 27B and its Q8_0 head run."""
    return list(dict.fromkeys(launch.source for launch in flagship_launches(arch)))


def cold():
    """One source of each file that only other models reach on CUDA, or only loading."""
    shared = {source.files[-1]: source for source in hot(0)[::-1] if source.files[-1] != "delta_net.cl"}
    own = [
        READ_MEMORY,
        Source(("map_rows.cl",), MapArguments),
        Source(("block_conv.cl",), BlockConvArguments),
        Source(("weights.h", "sampling.h", "walk.cl"), WalkArguments, tuple(weight_layout(Q4_K).macros.items())),
        to_fragments(MATRIX).source,
    ]
    return own + [shared[name] for name in shared.keys() - {source.files[-1] for source in hot(89)}]


def assert_no_spills(source, arch):
    log = compiled(source, arch).log
    assert "warning" not in log and set(re.findall(r"(\d+) bytes spill stores", log)) == {"0"}, log


def code_of(kernel, width):
    """Of the trunk's first such launch, for sm_89. That of attention is on the main cache, not on its q8_0 ring."""
    steps = flagship("cuda").programs[0].steps_at(card(89), width)
    launch = next(step for step in steps if step.kernel == kernel and step.macros.get("KEY_BITS") != 8)
    return disassemble(compiled(launch.source, 89).cubin)[kernel], launch


def test_no_kernel_file_is_left_out():
    folder = resources.files("ggtool").joinpath("kernels")
    files = [file.name for file in folder.iterdir()] + [
        f"cuda/{file.name}" for file in folder.joinpath("cuda").iterdir()
    ]
    compiled_files = {source.files[-1] for source in hot(89) + cold()} | {"delta_net.cl"}  # that one is OpenCL's alone
    assert {name for name in files if name.endswith((".cl", ".cu"))} == compiled_files


@pytest.mark.parametrize("arch", [75, 90])
def test_hot_kernels_compile_without_spills(arch):
    for source in hot(arch):
        assert_no_spills(source, arch)


def intended_groups(launch):
    if launch.kernel == "attention":
        return {1: 4, 3: 3, 6: 2}[launch.macros["TILES"]]
    return 3 if launch.kernel == "mat_mul_medium" and launch.macros["GROUP_SIZE"] == 128 else 2


@pytest.mark.parametrize("arch", [86, 89, 120])
def test_hot_kernels_of_the_12_and_16_gb_recipes_fill_the_multiprocessor_without_spills(arch, tmp_path):
    launches = {}
    for recipe, head_type, gate_type in SERVED:
        file = read_gguf(write_flagship_header(tmp_path / "27b.gguf", head_type, gate_type), header_only=True)
        assemble(file, backend := GpuBackend("cuda"), lay_out(file, resolve_settings(recipe, {}).engine(), is_gpu=True))
        for program in backend.programs:
            # The other options of a narrow product change its warps, and its groups are largest at these widths.
            others = (program.steps_at(card(arch), width, option=option) for width in (8, 16) for option in (1, 2))
            for step in itertools.chain(program.launches(card(arch)), *others):
                launches[step.source, step.kernel, step.n_threads, step.shared_bytes] = step
    for launch in launches.values():
        assert_no_spills(launch.source, arch)
        n_resident = count_resident(launch, arch, compiled(launch.source, arch).log)
        assert n_resident >= intended_groups(launch), (launch.kernel, launch.macros, launch.n_threads)


def test_attention_on_an_f16_cache_keeps_two_groups_resident_up_to_three_tiles():
    launches = {each.macros["TILES"]: each for each in flagship_launches(89, "24gb-262k") if each.kernel == "attention"}
    for n_tiles, n_groups in ((1, 2), (3, 2), (6, 1)):
        assert_no_spills(source := launches[n_tiles].source, 89)
        assert count_resident(launches[n_tiles], 89, compiled(source, 89).log) == n_groups


@pytest.mark.parametrize("arch", [75, 90])
def test_hot_kernels_use_the_intended_instructions(arch):
    launches = {launch.kernel: launch for launch in flagship_launches(arch)}
    for kernel, instruction in INSTRUCTIONS.items():
        lines = disassemble(compiled(launches[kernel].source, arch).cubin)[kernel]
        assert count(lines, instruction) and bool(count(lines, "ACQBULK")) == (arch >= 90), kernel
        # The assembler may move a load of constant memory ahead of the wait. Only weights may be read so.
        assert all(".NA." in line for line in lines if line.startswith("LDG") and ".CONSTANT" in line), kernel


def test_q4_0_attention_at_four_rows_takes_at_most_80_instructions_for_a_position():
    lines, launch = code_of("attention", 4)
    tile = loops_around(lines, "HMMA")[0]
    assert launch.groups[0] == 1 and count(tile, "HMMA") == count(lines, "HMMA")  # one group has all 24 queries
    assert count(tile) * (launch.n_threads // 32) / 64 <= 80


def test_the_wide_product_takes_at_most_eight_and_a_half_instructions_for_each_on_matrix_units():
    block, unit = loops_around(code_of("mat_mul_wide", 512)[0], "IMMA")
    assert (3 * count(block) + count(unit)) / (4 * count(block, "IMMA")) <= 8.5  # a unit is four blocks


def test_the_narrow_product_takes_at_most_24_loads_for_a_unit():
    (unit,) = loops_around(code_of("mat_mul_narrow", 4)[0], "IMMA")
    assert count(unit, "IMMA") == 512 // 32 and count(unit, "LD") <= 24


def test_the_kernels_of_other_models_compile():
    sources = cold()
    for layout in {
        weight_layout(kind, "cuda") for kind in (F32, BF16, Q2_0, Q4_0, Q5_1, Q6_K)
    }:  # each branch of weights.h
        macros = tuple(layout.macros.items())
        if layout.in_fragments:
            for file, size in (("cuda/product_narrow.cu", "TILES"), ("cuda/product_wide.cu", "PANELS")):
                sources.append(Source(("weights.h", "cuda/product.h", file), ProductArguments, (*macros, (size, 1))))
        else:
            sources.append(Source(("weights.h", "product_dot.cl"), ProductArguments, macros))
    for source in sources:
        assert compiled(source, 75).cubin.startswith(b"\x7fELF")


def test_the_cache_compiles_once_and_mends_a_damaged_entry(monkeypatch, tmp_path):
    monkeypatch.setenv("GGTOOL_CACHE", str(tmp_path))
    source, keys, compile_source = READ_MEMORY, [], compiler.compile_source
    monkeypatch.setattr(compiler, "compile_source", lambda *key: keys.append(key) or compile_source(*key))
    cubin = compiler.cached_cubin(source, 86)
    assert (compiler.cached_cubin(source, 86), len(keys)) == (cubin, 1)
    (entry,) = (system.cache_folder() / "kernels").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert (compiler.cached_cubin(source, 86), len(keys)) == (cubin, 2)
    assert compiler.cached_cubin(source, 90) != cubin


def test_a_compiler_error_is_reported_with_its_log():
    with pytest.raises(DeviceError, match=r"(?s)could not compile head_norm\.h for sm_90.*HEAD_SIZE"):
        compiler.compile_source(Source(("head_norm.h",), DeltaNetArguments), 90)
