"""Every kernel through the real CUDA compiler, which needs no GPU."""

import re
import subprocess
from importlib import metadata, resources

import pytest
from support.backends import flagship_launches, require_cuda_test_extra

from ggtool import system
from ggtool.backends.gpu.device import DeviceError, Source
from ggtool.backends.gpu.layouts import weight_layout
from ggtool.formats.tensors import RUNNABLE_TYPES

require_cuda_test_extra()
compiler = pytest.importorskip("ggtool.backends.cuda.compiler")

INSTRUCTIONS = {
    "mat_mul_one": "IDP.4A", "mat_mul_few": "IDP.4A", "mat_mul_wide": "IDP.4A", "attention_mma": "HMMA",
    "mat_mul_mma_8": "IMMA", "mat_mul_mma_16": "IMMA", "mat_mul_mma_wide": "IMMA",
}  # fmt: skip
# What the 27B and its Q8_0 head run, and the kernels that only other models reach.
HOT = list(dict.fromkeys(launch.source for launch in flagship_launches(has_matrix_units=True)))
COLD = [
    next(launch.source for launch in flagship_launches(False) if launch.kernel == "attention"),
    Source(("read_memory.cl",)),
]


def disassemble(cubin, folder):
    tool = next(file for file in metadata.files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm").locate()
    (folder / "kernels.cubin").write_bytes(cubin)
    listing = subprocess.run([tool, "-c", folder / "kernels.cubin"], capture_output=True, text=True, check=True).stdout
    parts = re.split(r"^\.text\.(\w+):$", listing, flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def test_no_kernel_file_is_left_out():
    files = {file.name for file in resources.files("ggtool").joinpath("kernels").iterdir()}
    assert {name for name in files if not name.endswith(".h")} == {source.files[-1] for source in HOT + COLD}


@pytest.mark.parametrize("arch", [75, 86, 89, 90, 120])
def test_kernels_compile_without_spills_to_the_intended_instructions(arch, tmp_path):
    seen = set()
    for source in HOT + COLD:
        compiled = compiler.compile_source(source, arch)
        assert "warning" not in compiled.log
        spills = re.findall(r"(\d+) bytes spill stores", compiled.log)
        assert spills and (source in COLD or set(spills) == {"0"}), compiled.log
        if source.files[-1].endswith(".cu") or ("BASE3", 1) in source.macros:
            for kernel, code in disassemble(compiled.cubin, tmp_path).items():
                assert INSTRUCTIONS.get(kernel, "") in code, kernel
                seen.add(kernel)
    assert seen >= INSTRUCTIONS.keys()


def test_every_other_weight_layout_compiles():
    for layout in {weight_layout(kind) for kind in RUNNABLE_TYPES}:
        for file in ("product_dot.cl", "product_mma.cu") if layout.bits == 2 else ("product_dot.cl",):
            if (source := layout.source("product.h", file)) not in HOT:
                assert compiler.compile_source(source, 75).cubin.startswith(b"\x7fELF")


def test_the_cache_compiles_once_and_mends_a_damaged_entry(monkeypatch, tmp_path):
    monkeypatch.setenv("GGTOOL_CACHE", str(tmp_path))
    source, compiled, compile_source = Source(("read_memory.cl",)), [], compiler.compile_source
    monkeypatch.setattr(compiler, "compile_source", lambda *key: compiled.append(key) or compile_source(*key))
    cubin = compiler.cached_cubin(source, 86)
    assert (compiler.cached_cubin(source, 86), len(compiled)) == (cubin, 1)
    (entry,) = (system.cache_folder() / "kernels").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert (compiler.cached_cubin(source, 86), len(compiled)) == (cubin, 2)
    assert compiler.cached_cubin(source, 90) != cubin


def test_a_compiler_error_is_reported_with_its_log():
    with pytest.raises(DeviceError, match=r"(?s)could not compile delta_net\.cl for sm_90.*HEAD_SIZE"):
        compiler.compile_source(Source(("delta_net.cl",)), 90)
