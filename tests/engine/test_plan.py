"""Memory plans for the grafted 27B, from its header alone."""

import re
import shlex
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support.backends import GPUS, card, device_of, target_of
from support.flagship import write_flagship_header
from support.processes import ggtool, ggtool_json

from ggtool import system
from ggtool.backends.select import Target
from ggtool.engine.build.plan import plan_memory
from ggtool.engine.loading import load_engine
from ggtool.engine.settings import EngineSettings
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import read_gguf
from ggtool.recipe.files import resolve_settings

GIB = 1 << 30


@pytest.fixture(scope="module")
def header(tmp_path_factory):
    return write_flagship_header(tmp_path_factory.mktemp("27b") / "27b.gguf")


@pytest.fixture
def plan(header, monkeypatch):
    def plan(recipe, backend="cuda", host_gib=32, **flags):
        monkeypatch.setattr(system, "available_memory_bytes", lambda: host_gib * GIB)
        flags.setdefault("vram_reserve", GIB)
        return plan_memory(
            read_gguf(header, header_only=True), resolve_settings(recipe, flags).engine(), Target(backend)
        )

    return plan


@pytest.mark.parametrize("backend", ["cuda", "opencl"])
@pytest.mark.parametrize(
    ("recipe", "gib", "n_ctx", "vram_cells"),
    [
        ("12gb-262k", 12, 262_144, 242_176),
        ("12gb-262k-q8", 12, 262_144, 119_000),
        ("8gb", 8, 65_536, 32_768),
        ("16gb-262k", 16, 262_144, 242_176),
        ("24gb-262k", 24, 262_144, 262_144),
    ],
)
def test_each_recipe_plans_its_whole_window(plan, backend, recipe, gib, n_ctx, vram_cells):
    found = plan(recipe, backend)
    assert (found.n_ctx, found.items["reserve"], "draft-mtp" in found.layout.drafts) == (n_ctx, GIB, True)
    assert found.kv_vram_cells >= vram_cells and found.device_bytes <= gib * GIB
    # Base 3 on the device takes what the file does, less the embedding.
    assert found.items["weights"] == pytest.approx(5_935_527_936 - 278_118_400, rel=1e-5)
    assert found.items["scratch"] < 290e6


def test_auto_takes_every_position_that_fits(plan):
    found = plan("12gb-262k-q8", spec_type="draft-mtp")
    assert found.host_bytes > (262_144 - found.kv_vram_cells) * 34_816
    with pytest.raises(GgtoolError, match=f"it fits with --kv-vram-cells {found.kv_vram_cells}$"):
        plan("12gb-262k-q8", spec_type="draft-mtp", kv_vram_cells=found.kv_vram_cells + 256)


@pytest.mark.parametrize(
    ("recipe", "vram_cells"),
    [("12gb-262k", 262_144), ("12gb-262k-q8", 130_048), ("8gb", 36_352), ("16gb-262k", 262_144)],
)
def test_what_version_0_1_planned_still_fits(plan, recipe, vram_cells):
    assert plan(recipe, kv_vram_cells=vram_cells).kv_vram_cells == vram_cells


def test_drafts_get_shorter_before_a_plan_is_refused(plan):
    whole = plan("12gb-262k", kv_vram_cells=262_144)
    tight = plan("12gb-262k", kv_vram_cells=262_144, vram_free=whole.device_bytes - 1)
    assert [max(each.layout.drafts.values()) for each in (whole, tight)] == [32, 7]


def test_the_reserve_follows_the_system_and_what_the_driver_can_tell(grafted, monkeypatch):
    def reserve(backend, **settings):
        return plan_memory(read_gguf(grafted), EngineSettings(**settings), Target(backend)).items["reserve"] >> 20

    monkeypatch.setattr(system, "pages_vram", lambda: False)
    assert [reserve(api, vram_bytes=4 * GIB) for api in GPUS] == [1024, 256]
    assert reserve("opencl", vram_free_bytes=4 * GIB) == 256
    monkeypatch.setattr(system, "pages_vram", lambda: True)
    assert reserve("cuda", vram_free_bytes=4 * GIB) == 1024


def test_opencl_is_held_to_its_largest_buffer_and_its_share_of_unified_memory(grafted):
    def plan(**limits):
        device = SimpleNamespace(info=replace(card(0), **{"memory_bytes": 4 * GIB} | limits))
        return plan_memory(read_gguf(grafted), EngineSettings(n_ctx=1 << 17), Target("opencl", device))

    with pytest.raises(GgtoolError, match=r"0\.12 GiB of VRAM in one buffer, and has 0\.06 GiB.*with -ctk q4_0"):
        plan(max_region_bytes=64 << 20)
    assert plan(is_unified=True).budget.device_bytes == 4 * GIB


@pytest.mark.parametrize(
    ("groups", "files", "left"),
    [
        ("0::/a/b", {"a/memory.max": 900, "a/memory.current": 500, "a/b/memory.max": "max"}, 430),
        ("0::/a", {"memory.max": 700, "memory.current": 650, "a/memory.max": 900, "a/memory.current": 100}, 80),
        ("3:cpu:/\n2:memory:/x", {"memory/memory.limit_in_bytes": 900, "memory/memory.usage_in_bytes": 100}, 805),
        ("0::/a", {"a/memory.max": "max", "a/memory.high": 600, "a/memory.current": 100}, 530),
        ("0::/", {"memory.max": "max"}, None),
    ],
)
def test_the_tightest_control_group_limits_the_host(tmp_path, groups, files, left):
    for name, value in {f"sys/fs/cgroup/{name}": v for name, v in files.items()}.items() | {
        ("proc/self/cgroup", groups)
    }:
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{value}\n")
        path.with_name("memory.stat").write_text("anon 99\nactive_file 10\ninactive_file 20\ntotal_active_file 5\n")
    assert system.linux_memory_left(tmp_path) == left


def test_a_draft_window_keeps_the_heads_cache_small(plan):
    windowed, whole = (plan("24gb-262k", vram=32 * GIB, spec_draft_window=window).items["kv"] for window in (16384, 0))
    assert whole - windowed == pytest.approx((262_144 - 16384) * 4096, rel=0.01)


def test_a_small_host_is_refused_with_what_would_fit(plan):
    with pytest.raises(
        GgtoolError, match=r"4\.\d\d GiB of host memory, and has 4\.00 GiB.*it fits with -ctk q4_0 -ctv q4_0$"
    ):
        plan("12gb-262k-q8", host_gib=4)
    with pytest.raises(GgtoolError, match=r"it fits with -c \d+$") as refusal:
        plan("8gb", host_gib=1, ctx_size=262_144)
    n_ctx = int(str(refusal.value).split()[-1])
    assert plan("8gb", host_gib=1, ctx_size=n_ctx).n_ctx == n_ctx
    with pytest.raises(GgtoolError):
        plan("8gb", host_gib=1, ctx_size=n_ctx + 1024)


def test_the_cpu_puts_on_disk_what_memory_cannot_hold(plan):
    found = plan("cpu", "cpu", host_gib=9, ctx_size=65_536)
    assert 0 < found.kv_vram_cells < 65_536 and found.disk_bytes == (65_536 - found.kv_vram_cells) * 17 * 2176
    with pytest.raises(GgtoolError, match=r"GiB of memory, and has 6\.00 GiB.*no context is short enough"):
        plan("cpu", "cpu", host_gib=6)


def test_the_command_plans_without_a_gpu_and_its_advice_works(header):
    command = ("plan", "-m", header, "--recipe", "12gb-262k", "--vram-reserve", "256MiB")  # Windows' default is more
    result = ggtool_json(*command, "--vram", "12 GB")
    assert (result["n_ctx"], result["device_bytes"]) == (262_144, sum(result["items"].values()))
    assert re.search(r"\[W+H+K+R*S+-+ *\]", ggtool(*command).stdout)
    assert "GiB of VRAM, and has 4.00 GiB" in ggtool(*command, "--vram", "4GiB", expect=1).stderr
    advice = ggtool(*command, "--vram", "6.25GiB", "-c", 65536, expect=1).stderr.partition("it fits with ")[2]
    assert ggtool_json(*command, "--vram", "6.25GiB", "-c", 65536, *shlex.split(advice))["n_ctx"] == 65536
    assert "not a size such as 12GiB" in ggtool(*command, "--vram", "12", expect=2).stderr


@pytest.mark.gpu
def test_the_plan_is_what_opencl_allocates(grafted):
    engine = load_engine(read_gguf(grafted), EngineSettings(n_ctx=4096, kv_vram_cells=256), target_of("opencl"))
    plan, buffers = engine.plan, device_of("opencl")._buffers
    on_host = sum(buffer.size for buffer in buffers if buffer.flags & 16)  # CL_MEM_ALLOC_HOST_PTR
    assert on_host == plan.host_bytes - (512 << 20) - plan.device_bytes > 3 * (4096 - 256) * 1024
    assert sum(buffer.size for buffer in buffers) - on_host == plan.device_bytes - plan.items["reserve"]


def test_the_plan_is_what_the_cpu_allocates(grafted, monkeypatch):
    from ggtool import _native

    sizes, allocate = [], _native.allocate
    monkeypatch.setattr(_native, "allocate", lambda n_bytes: sizes.append(n_bytes) or allocate(n_bytes))
    plan = load_engine(read_gguf(grafted), EngineSettings("cpu", n_ctx=4096, kv_vram_cells=256)).plan
    assert (sum(sizes), plan.disk_bytes) == (plan.device_bytes - plan.items["reserve"], 3 * (4096 - 256) * 1024)
