"""Everything in the Python code that differs between operating systems."""

import ctypes
import errno
import gc
import mmap
import os
import platform
import re
import signal
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

if sys.platform == "win32":
    from ggtool import win32

    _STOP_SIGNALS = (signal.SIGTERM, signal.SIGBREAK)
else:
    _STOP_SIGNALS = (signal.SIGTERM,)

# For each version of control groups: the files of its limits and its usage, and the prefix of its recursive counts.
_MEMORY_FILES = (
    (("memory.max", "memory.high"), "memory.current", ""),
    (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
)
_IN_USE_ERRORS = (5, 32, 1224)  # access denied, sharing violation, user-mapped file
_n_cores_asked: int | None = None


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folder of each control group around this process that may have the controller, in either version."""
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 names none
            mount, group = root / "sys/fs/cgroup" / (controllers and controller), Path(name.lstrip("/"))
            yield from (mount / each for each in (group, *group.parents))


def _numbers_in(path: Path) -> list[int]:
    """Read a control group's file. It has no numbers if it is missing, or if it says that there is no limit."""
    words = path.read_text().split() if path.exists() else []
    return list(map(int, words)) if all(map(str.isdecimal, words)) else []


def _cpu_quotas(root: Path) -> Iterator[int]:
    """Yield the cores' worth of time that each control group allows. More threads would be paused mid-step."""
    for folder in _control_groups(root, "cpu"):
        match [n for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for n in _numbers_in(folder / name)]:
            case [quota, period]:
                yield max(1, quota // period)


def linux_cores(cpus: Iterable[int], root: Path = Path("/")) -> int:
    """Count the physical cores that hold these logical processors, within the tightest quota."""
    siblings = (root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list" for cpu in cpus)
    return min([len({path.read_text() if path.exists() else path for path in siblings}), *_cpu_quotas(root)])


def use_cores(n_cores: int | None) -> None:
    """Apply `--threads` to every pool that this process starts from now on."""
    global _n_cores_asked
    _n_cores_asked = n_cores


def windows_core_ranks(records: bytes, affinity_mask: int) -> list[int]:
    """Rank the cores in SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX records, one to each. A mask of 0 allows all."""
    ranks, offset = [], 0
    while offset < len(records):
        n_bytes, efficiency_class, mask, group = struct.unpack_from("<4xIxB22xQH", records, offset)
        if not affinity_mask or (group == 0 and mask & affinity_mask):
            ranks.append(efficiency_class)
        offset += n_bytes
    return ranks


def _sysctl(*arguments: str) -> str:
    return subprocess.check_output(["/usr/sbin/sysctl", *arguments], text=True).strip()


def macos_core_ranks(report: str) -> list[int]:
    """Rank the cores in the output of `sysctl hw`: 0 for the efficiency cores, and 1 for every other kind.

    A Mac may have no such cores, as the M5 Pro's levels are Super and Performance. Older ones have no levels at all.
    """
    values = dict(re.findall(r"^hw\.([\w.]+): (.*)$", report, re.MULTILINE))
    ranks = []
    for level in (
        key.removesuffix(".physicalcpu") for key in values if re.fullmatch(r"perflevel\d+\.physicalcpu", key)
    ):
        name = values.get(f"{level}.name", "Performance" if level == "perflevel0" else "Efficiency")
        ranks += [int(name != "Efficiency")] * int(values[f"{level}.physicalcpu"])
    return ranks or [1] * int(values["physicalcpu"])


def _core_ranks() -> list[int]:
    """Return a number for each physical core that this process may use, which is higher for a faster kind."""
    if sys.platform == "win32":
        return windows_core_ranks(win32.core_records(), win32.affinity_mask())
    if sys.platform == "darwin":
        return macos_core_ranks(_sysctl("hw"))
    return [0] * linux_cores(os.sched_getaffinity(0))


def physical_cores() -> int:
    """Count the cores that this process may use, not counting SMT siblings."""
    return _n_cores_asked or len(_core_ranks())


def count_performance_cores(ranks: list[int]) -> int:
    """Count all but the slowest kind. A laptop with under four such cores has most of its speed in the others."""
    n_faster = sum(rank > min(ranks) for rank in ranks)
    return n_faster if n_faster >= 4 else len(ranks)


def performance_cores() -> int:
    """Count the cores for a forward pass, whose threads wait for one another after every op."""
    return _n_cores_asked or count_performance_cores(_core_ranks())


def memory_bytes() -> int:
    import psutil

    return int(psutil.virtual_memory().total)


def linux_memory_left(root: Path = Path("/")) -> int | None:
    """Return what the tightest control group around this process lets it take. Cached files give way, so they count."""
    left = []
    for folder in _control_groups(root, "memory"):
        for limit_files, usage_file, prefix in _MEMORY_FILES:
            if limits := [limit for name in limit_files for limit in _numbers_in(folder / name)]:
                counts = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                cached = sum(int(counts.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
                left.append(max(0, min(limits) - int((folder / usage_file).read_text()) + cached))
    return min(left, default=None)


def available_memory_bytes() -> int:
    """Return what this process can take without being killed, or pushing other programs into swap.

    On macOS psutil counts only free and inactive pages, though the system compresses others to make room. The
    kernel's own figure is the percentage that is neither wired nor compressed yet.
    """
    import psutil

    memory = psutil.virtual_memory()
    if sys.platform == "darwin":
        return int(max(memory.available, memory.total * int(_sysctl("-n", "kern.memorystatus_level")) // 100))
    left = linux_memory_left() if sys.platform == "linux" else None
    return int(memory.available if left is None else min(memory.available, left))


def return_freed_memory() -> None:
    """Collect garbage, and make glibc give up the free pages inside its heaps, which it would keep."""
    gc.collect()
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # musl has none, and needs none


def processor_name() -> str:
    if sys.platform == "darwin":
        return _sysctl("-n", "machdep.cpu.brand_string")
    report = path.read_text() if (path := Path("/proc/cpuinfo")).exists() else ""
    found = re.search(r"^model name\s*: (.+)$", report, re.MULTILINE)
    return found[1] if found else platform.processor() or platform.machine()


def is_wsl() -> bool:
    """Whether this is Linux under WSL2, with Windows' GPU."""
    return Path("/dev/dxg").exists()


def pages_vram() -> bool:
    """Whether Windows manages the card, here or under WSL2. It overcommits VRAM, and pages it out silently."""
    return sys.platform == "win32" or is_wsl()


def cache_folder() -> Path:
    import platformdirs

    return Path(os.environ.get("GGTOOL_CACHE") or platformdirs.user_cache_dir("ggtool"))


def expand_home(path: str | Path) -> Path:
    """Expand a leading `~`. A name such as `~old.gguf`, which is nobody's home, stays as it is."""
    text = os.fspath(path)
    if sys.platform == "win32" and not re.match(r"~($|[/\\])", text):  # Python would take any name for a user's
        return Path(text)
    return Path(os.path.expanduser(text))  # noqa: PTH111


def change_time_ns(path: Path) -> int:
    """Return when a file last changed in any way. Unlike the modification time, no ordinary tool sets this back."""
    if sys.platform == "win32":  # where st_ctime is the time of creation
        return win32.change_time_ns(path)
    return path.stat().st_ctime_ns


def is_in_use(error: OSError) -> bool:
    """Whether this is Windows refusing to delete or replace a file that some process has open or mapped."""
    return getattr(error, "winerror", None) in _IN_USE_ERRORS


def replace_file(source: Path, target: Path) -> None:
    """Rename a file over another, with retries on Windows, where a reader or a virus scanner may be in the way."""
    for pause_seconds in (0.01, 0.03, 0.1, 0.3, 1, 2, None):
        try:
            source.replace(target)
            return
        except OSError as error:
            if not (pause_seconds and is_in_use(error)):
                raise
            time.sleep(pause_seconds)


def try_lock(file: IO[bytes]) -> bool:
    """Lock an open file until it is closed, unless another has it locked. It can still be read. The position moves."""
    try:
        if sys.platform == "win32":
            import msvcrt

            file.seek(1 << 30)  # Windows bars others from reading a locked byte
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError | PermissionError)  # some network disks have no locks
    return True


def map_for_reading(path: Path) -> mmap.mmap:
    """Map a whole file read-only, in huge pages where the kernel and the file system have them."""
    with path.open("rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if sys.platform == "linux":
        with suppress(OSError):
            data.madvise(mmap.MADV_HUGEPAGE)
    return data


def grow_sparse(file: IO[bytes], n_bytes: int) -> None:
    """Make an empty file one hole, which takes no space."""
    if sys.platform == "win32":
        win32.grow_sparse(file, n_bytes)
    else:
        file.truncate(n_bytes)


def reserve_space(file: IO[bytes], offset: int, n_bytes: int) -> None:
    """Give a hole in a sparse file its blocks. Raises OSError if the disk is full."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), offset, n_bytes)
        return
    file.seek(offset)
    for start in range(0, n_bytes, 1 << 20):
        file.write(bytes(min(1 << 20, n_bytes - start)))
    file.flush()


def open_unnamed(folder: Path, mode: int) -> int | None:
    """Open a file in `folder` that the kernel deletes if we die, or None if there is no such thing."""
    if sys.platform != "linux" or not Path("/proc/self/fd").is_dir():
        return None
    try:
        return os.open(folder, os.O_TMPFILE | os.O_RDWR, mode)
    except OSError as error:
        if error.errno in (errno.EOPNOTSUPP, errno.EISDIR):
            return None
        raise


def name_unnamed(descriptor: int, path: Path) -> None:
    """Give a file from `open_unnamed` its first name."""
    # With a directory descriptor Python calls linkat, which can follow the /proc link.
    folder = os.open("/proc/self/fd", os.O_RDONLY)
    try:
        os.link(str(descriptor), path, src_dir_fd=folder, follow_symlinks=True)
    finally:
        os.close(folder)


def on_stop_request(handler: Callable[..., object] | signal.Handlers) -> None:
    """Set the handler of SIGTERM, and on Windows, where no other process can send that, of Ctrl-Break."""
    for number in _STOP_SIGNALS:
        signal.signal(number, handler)


def on_window_close(action: Callable[[], object]) -> None:
    """Call `action` on a thread when the Windows console closes, which would otherwise end the process at once."""
    if sys.platform == "win32":
        win32.on_window_close(action)


def keep_signals_from_event_loop() -> None:
    """Stop Windows from waking the event loop at each signal, which can fail with a traceback.

    A handler then runs when the loop next wakes by itself.
    """
    if sys.platform == "win32":
        signal.set_wakeup_fd(-1)


def start_python(arguments: Iterable[str], env: Mapping[str, str], **options: Any) -> "subprocess.Popen[Any]":
    """Start this Python as a direct child. In a virtual environment on Windows, `sys.executable` is only a launcher."""
    program = sys.executable
    if sys.platform == "win32" and sys.prefix != sys.base_prefix:
        program, env = vars(sys)["_base_executable"], {**env, "__PYVENV_LAUNCHER__": sys.executable}
    return subprocess.Popen([program, *arguments], env=env, **options)


def passing_on(handle: int) -> dict[str, Any]:
    """Return the options with which `start_python` gives a child this handle or descriptor, and no other."""
    if sys.platform == "win32":
        os.set_handle_inheritable(handle, True)
        return {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})}
    return {"pass_fds": [handle]}


def inherited_connection(handle: int) -> Any:
    """Open the end of a `multiprocessing.Pipe` that the parent passed on."""
    from multiprocessing import connection

    return vars(connection)["PipeConnection" if sys.platform == "win32" else "Connection"](handle)


def wait_for_exit_of_parent(parent: int) -> None:
    """Wait for the parent to exit. `parent` is its id, which on Windows `os.getppid` gives even after that."""
    if sys.platform == "win32":
        import psutil

        with suppress(psutil.NoSuchProcess):
            psutil.Process(parent).wait()
    else:
        while os.getppid() == parent:
            time.sleep(1)


def leave_no_core_dump() -> None:
    if sys.platform == "win32":
        win32.show_no_crash_dialog()
    else:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
