"""What every child process runs first. It comes before any slow import."""

import logging
import os
import pkgutil
import signal
import sys
import threading
from logging.handlers import QueueHandler

from ggtool import system
from ggtool.processes.channel import Channel
from ggtool.processes.parent import Parent


def _exit_with_parent(parent_id: int) -> None:
    system.wait_for_exit_of_parent(parent_id)
    os._exit(1)


def run(main: str, handle: int, log_level: int) -> int:
    """Call the function that `main` names, which returns the exit code."""
    parent = Parent(Channel(system.inherited_connection(handle)))
    # A terminal and a service manager signal the whole group, but only the parent knows when the work is done.
    signal.signal(signal.SIGINT, lambda *given: parent.is_interrupted and signal.default_int_handler(*given))
    system.on_stop_request(signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    os.dup2(2, 1)  # standard output is for the parent's results
    log = logging.getLogger("ggtool")
    log.addHandler(QueueHandler(parent))  # type: ignore[arg-type]  # it only ever puts
    log.setLevel(log_level)
    try:
        return int(pkgutil.resolve_name(main)(parent))
    except (EOFError, KeyboardInterrupt):
        return 0
    except Exception:
        log.exception("an internal error")
        return 1
    finally:
        parent.send()
        sys.stderr.flush()


if __name__ == "__main__":
    # The next model may be waiting for this memory, and need not wait for it to be freed piece by piece.
    os._exit(run(sys.argv[1], *map(int, sys.argv[2:])))
