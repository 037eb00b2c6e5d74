"""How long jobs report their progress."""

import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache

Advance = Callable[[int], object]
_LOG_SECONDS = 30


@contextmanager
def byte_progress(label: str, n_bytes: int) -> Iterator[Advance]:
    """Show a progress bar on standard error if that is a terminal, and yield the function that advances it."""
    from tqdm import tqdm

    with tqdm(desc=label, total=n_bytes, unit="B", unit_scale=True, file=sys.stderr, disable=None, leave=False) as bar:
        yield bar.update


@contextmanager
def line_progress(n_done: int, n_lines: int | None) -> Iterator[Advance]:
    """Show how many lines are done: as a bar on a terminal, and elsewhere as a line in the log twice a minute."""
    from tqdm import tqdm
    from tqdm.contrib.logging import logging_redirect_tqdm

    last_logged, log = time.monotonic(), logging.getLogger("ggtool")

    def advance(n_more: int) -> None:
        nonlocal n_done, last_logged
        n_done += n_more
        if time.monotonic() - last_logged > _LOG_SECONDS:
            last_logged = time.monotonic()
            log.info("%s lines are done", f"{n_done:,} of {n_lines:,}" if n_lines else f"{n_done:,}")

    if not sys.stderr.isatty():
        yield advance
        return
    with logging_redirect_tqdm([log]), tqdm(total=n_lines, initial=n_done, unit=" lines", leave=False) as bar:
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


def format_timings(report: Mapping[str, float]) -> str:
    """Format a reply's `timings`, which have llama-server's names."""
    drafts = "; drafts: {draft_n_accepted} of {draft_n} accepted" * ("draft_n" in report)
    prompt = "prompt: {prompt_n} tokens at {prompt_per_second:.1f}/s, {cache_n} cached; "
    return (prompt + "reply: {predicted_n} tokens at {predicted_per_second:.1f}/s" + drafts).format_map(report)
