"""How long jobs report their progress."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

Advance = Callable[[int], object]


@contextmanager
def byte_progress(label: str, n_bytes: int) -> Iterator[Advance]:
    """Show a progress bar on standard error if that is a terminal, and yield the function that advances it."""
    from tqdm import tqdm

    with tqdm(desc=label, total=n_bytes, unit="B", unit_scale=True, file=sys.stderr, disable=None, leave=False) as bar:
        yield bar.update


@cache
def log_once(log: Callable[..., object], message: str, *arguments: object) -> None:
    """Call a logger's method, unless this process has already logged the same line through here."""
    log(message, *arguments)


def format_gib(n_bytes: int) -> str:
    """Format a size in GiB, the unit that cards are sold in."""
    return f"{n_bytes / 2**30:.2f} GiB"


def format_bytes(n_bytes: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if n_bytes >= size:
            return f"{n_bytes / size:.1f} {unit}"
    return f"{n_bytes:.0f} B"
