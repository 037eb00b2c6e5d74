"""Stand-ins for what Wine 8 gets wrong."""

import _socket
import ctypes
import errno
import os


def _refuse_link(*_: object, **__: object) -> None:
    """Wine reports a link as made, and makes none. Windows, too, refuses outside developer mode."""
    raise OSError(errno.EINVAL, "Wine has no symbolic links")


def _parent_id() -> int:
    """Python's own needs PssCaptureSnapshot."""
    import psutil

    return psutil.Process().ppid()


os.symlink, os.getppid = _refuse_link, _parent_id
# Wine's desktop inherits standard error from the first process that needs it, as any use of COM does, and outlives it.
# If that were a child, its parent would wait for ever for the pipe to end. So the outermost Python starts it.
ctypes.windll.user32.GetDesktopWindow()
# Wine refuses these options, and the Anthropic SDK sets those that Python names.
del _socket.TCP_KEEPCNT, _socket.TCP_KEEPIDLE, _socket.TCP_KEEPINTVL
