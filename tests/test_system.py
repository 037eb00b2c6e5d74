"""The calls that differ between operating systems, on whichever one this is."""

import os
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from support.flagship import write_flagship_header

from ggtool import system
from ggtool.backends.select import Target
from ggtool.engine.build.plan import plan_memory
from ggtool.formats.gguf_read import read_gguf
from ggtool.recipe.files import resolve_settings

TWO_KINDS = """hw.ncpu: 11
hw.perflevel0.physicalcpu: 5
hw.perflevel0.physicalcpu_max: 5
hw.perflevel1.physicalcpu: 6
hw.perflevel1.physicalcpu_max: 6
hw.physicalcpu: 11
hw.physicalcpu_max: 11
"""


def core_record(efficiency_class, mask, group=0):
    return struct.pack("<IIBB20xHQH6x", 0, 48, mask.bit_count() > 1, efficiency_class, 1, mask, group)


@pytest.mark.parametrize(
    ("affinity", "n_physical", "n_performance"),
    [(0, 15, 6), (0b11, 1, 1), (0xFFF, 6, 6), (0xFF00F, 10, 10), (0xFF000, 8, 8), (0x10FF, 5, 4)],
)
def test_windows_cores_are_counted_by_kind_within_the_affinity(affinity, n_physical, n_performance):
    """Six fast cores of two threads and eight slow ones, and one more in a second group."""
    fast, slow = ([core_record(1, 3 << 2 * i) for i in range(6)], [core_record(0, 1 << 12 + i) for i in range(8)])
    ranks = system.windows_core_ranks(b"".join([*fast, *slow, core_record(0, 1, group=1)]), affinity)
    assert (len(ranks), system.count_performance_cores(ranks)) == (n_physical, n_performance)


def levels(**n_cores):
    each = enumerate(n_cores.items())
    return "".join(f"hw.perflevel{i}.physicalcpu: {n}\nhw.perflevel{i}.name: {name}\n" for i, (name, n) in each)


@pytest.mark.parametrize(
    ("report", "counts"),
    [
        (TWO_KINDS, (11, 5)),
        ("hw.physicalcpu: 4\nhw.logicalcpu: 8\n", (4, 4)),
        (levels(Super=6, Performance=12), (18, 18)),
        (levels(Super=4, Efficiency=6), (10, 4)),
        (levels(Super=2, Performance=4, Efficiency=6), (12, 6)),
    ],
)
def test_macos_cores_are_counted_by_kind(report, counts):
    ranks = system.macos_core_ranks(report)
    assert (len(ranks), system.count_performance_cores(ranks)) == counts


def v1_quota(quota):
    return {"cpu/a/cpu.cfs_quota_us": quota, "cpu/a/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("cpus", "groups", "files", "n_cores"),
    [
        (range(10), "0::/", {}, 6),
        ([0, 1], "0::/", {}, 1),
        ([0, 2, 9], "0::/", {}, 3),
        ([0, 40], "0::/", {}, 2),  # a processor that /sys does not describe
        (range(10), "0::/", {"cpu.max": "max 100000"}, 6),
        (range(10), "0::/", {"cpu.max": "250000 100000"}, 2),
        (range(10), "0::/", {"cpu.max": "50000 100000"}, 1),
        (range(10), "0::/system.slice/a.service", {"system.slice/a.service/cpu.max": "300000 100000"}, 3),
        (range(10), "0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2),
        (range(10), "5:cpuset:/\n4:cpu,cpuacct:/a", v1_quota(400000), 4),
        (range(10), "4:cpu,cpuacct:/a", v1_quota(-1), 6),
    ],
)
def test_linux_cores_follow_siblings_affinity_and_quota(cpus, groups, files, n_cores, tmp_path):
    """Four cores of two threads, and two of one."""
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": groups}
    for cpu in range(10):
        siblings = f"{cpu & ~1}-{cpu | 1}" if cpu < 8 else cpu
        files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = siblings
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert system.linux_cores(cpus, tmp_path) == n_cores


def test_the_27b_starts_on_a_mac_of_16_gb_that_has_few_free_pages(monkeypatch, tmp_path):
    model = read_gguf(write_flagship_header(tmp_path / "27b.gguf"), header_only=True)
    settings = resolve_settings("cpu", {}).engine()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=16 << 30, available=5 << 30))
    monkeypatch.setattr(system, "_sysctl", lambda _, name: {"kern.memorystatus_level": "75"}[name])
    monkeypatch.setattr(system, "sys", SimpleNamespace(platform="darwin"))
    plan = plan_memory(model, settings, Target("cpu"))
    assert 5 << 30 < plan.host_bytes <= plan.budget.host_bytes == 12 << 30


def test_this_machines_cores_are_counted():
    assert 1 <= system.performance_cores() <= system.physical_cores() <= os.cpu_count()


def test_only_a_home_that_exists_is_expanded():
    assert system.expand_home("~/a.gguf") == Path.home() / "a.gguf" and system.expand_home("~") == Path.home()
    assert system.expand_home("~old.gguf") == Path("~old.gguf")


def test_a_sparse_file_is_not_written(tmp_path):
    n_bytes, n_free = 4 << 30, psutil.disk_usage(str(tmp_path)).free
    with tempfile.TemporaryFile(dir=tmp_path) as file:
        system.grow_sparse(file, n_bytes)
        assert os.fstat(file.fileno()).st_size == n_bytes
        assert n_free - psutil.disk_usage(str(tmp_path)).free < n_bytes // 2


def test_a_child_is_python_itself_in_this_environment_and_sees_its_parent_go():
    child = "import os, sys; from ggtool import system; parent = os.getppid(); print(os.getpid(), flush=True)\n"
    child += "system.wait_for_exit_of_parent(parent); print(sys.prefix == os.environ['PREFIX'])"
    parent = f"import os; from ggtool import system; system.start_python(['-c', {child!r}], os.environ).wait()"
    with system.start_python(["-c", parent], os.environ | {"PREFIX": sys.prefix}, stdout=subprocess.PIPE) as process:
        seen = psutil.Process(int(process.stdout.readline()))
        assert seen.ppid() == process.pid
        process.kill()
        assert process.stdout.read().strip() == b"True"
