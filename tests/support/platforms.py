"""What tests must do differently on another system."""

import ctypes
import signal
import sys

import pytest

IS_WINDOWS = sys.platform == "win32"
CTRL_C, CTRL_BREAK, WINDOW_CLOSED = 0, 1, 2
KILLED = 1 if IS_WINDOWS else -signal.SIGKILL  # the status after `Popen.kill`
_PROCESS_ALL_ACCESS = 0x1FFFFF


def send_console_event(process, event):
    """To this process alone, in the way of Windows itself: a new thread in it calls CtrlRoutine. It may have exited."""
    kernel32, pointer = ctypes.WinDLL("kernel32"), ctypes.c_void_p
    routine = ctypes.cast(ctypes.WinDLL("kernelbase").CtrlRoutine, pointer)  # the same address in every process
    handle = pointer(kernel32.OpenProcess(_PROCESS_ALL_ACCESS, False, process.pid))
    thread = pointer(kernel32.CreateRemoteThread(handle, None, pointer(0), routine, pointer(event), 0, None))
    kernel32.CloseHandle(thread)
    kernel32.CloseHandle(handle)


def ask_to_stop(process):
    """`process` must come from `system.start_python`."""
    if IS_WINDOWS:
        send_console_event(process, CTRL_BREAK)
    else:
        process.terminate()


def link_or_skip(link, target):
    try:
        link.symlink_to(target)
    except OSError as error:
        pytest.skip(f"cannot make a symbolic link: {error.strerror}")
