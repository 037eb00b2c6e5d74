"""Text that a person wrote: a prompt, a template, a list of keys. It is UTF-8, with or without a byte-order mark."""

import os
import sys
from pathlib import Path

from ggtool import system
from ggtool.errors import GgtoolError

MAX_CHARACTERS = 1 << 25


def argument_text(flag: str, value: str) -> str:
    try:
        return os.fsencode(value).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise GgtoolError(f"{flag} is not UTF-8 text: {error.reason}") from None


def read_typed_file(path: str | Path | None, newline: str | None = None, is_limited: bool = True) -> str:
    """Read a file, or with None standard input. `newline` is that of `open`: by default each line end reads as \\n."""
    name, source = ("standard input", sys.stdin.fileno()) if path is None else (path, system.expand_home(path))
    try:
        with open(source, encoding="utf-8-sig", newline=newline, closefd=path is not None) as file:
            text = file.read(MAX_CHARACTERS + 1 if is_limited else -1)
    except UnicodeDecodeError as error:
        raise GgtoolError(f"{name} is not UTF-8 text ({error.reason}); save it as UTF-8") from None
    if is_limited and len(text) > MAX_CHARACTERS:
        raise GgtoolError(f"{name} is longer than the limit of {MAX_CHARACTERS:,} characters")
    return text
