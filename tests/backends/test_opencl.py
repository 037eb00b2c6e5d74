"""The limits and extensions of real GPUs, which the other tests on PoCL do not reach."""

from contextlib import closing

import pytest
from support.backends import flagship_launches, open_opencl_or_skip

from ggtool.backends.check import Coverage, disagreement, kernel_errors
from ggtool.backends.gpu.backend import GpuBackend
from ggtool.backends.opencl.device import build_options, host_flags
from ggtool.formats.tensors import BF16, PTQ1_0


def test_the_27b_stays_within_the_smallest_gpus_limits():
    launches = flagship_launches(arch=0)
    assert max(launch.shared_bytes for launch in launches) <= 32 << 10
    assert max(launch.n_threads for launch in launches) <= 256
    assert not any(file.endswith(".cu") for launch in launches for file in launch.source.files)


@pytest.mark.parametrize(
    ("name", "version", "extensions", "expected"),
    [
        (
            "Intel(R) Arc(TM) A770",
            "OpenCL 3.0 NEO",
            "cl_khr_integer_dot_product cl_khr_subgroups",
            "-DDOT_KHR -DSUBGROUPS -cl-std=CL3.0",
        ),
        ("gfx1100", "OpenCL 2.0 ", "cl_khr_subgroups", "-DDOT_AMD_RDNA3 -DSUBGROUPS -cl-std=CL2.0"),
        ("gfx1030", "OpenCL 2.0 ", "", "-DDOT_AMD -cl-std=CL2.0"),
        ("gfx1010", "OpenCL 2.0 ", "", ""),
        ("NVIDIA GeForce RTX 4070", "OpenCL 3.0 CUDA", "cl_nv_device_attribute_query", "-DDOT_NVIDIA -cl-std=CL3.0"),
    ],
)
def test_extensions_are_used_where_a_device_has_them(name, version, extensions, expected):
    assert build_options(name, version, extensions) == expected.split()


@pytest.mark.gpu
def test_the_kernels_that_sum_over_a_group_hold_with_every_extension_of_the_device():
    coverage = Coverage(frozenset([PTQ1_0]), frozenset(), frozenset([20]), gates=frozenset([(PTQ1_0, BF16)]))
    with closing(open_opencl_or_skip()) as device:
        assert disagreement(kernel_errors(GpuBackend("opencl", device), coverage)) is None


def test_intel_is_forced_to_keep_the_slow_tier_on_the_host():
    assert (host_flags("cl_khr_fp16"), host_flags("cl_intel_mem_force_host_memory cl_khr_fp16")) == (16, 16 | 1 << 20)
