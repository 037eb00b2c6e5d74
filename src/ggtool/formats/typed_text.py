"""Text that a person wrote: a prompt, a template, a list of keys. It is UTF-8, with or without a byte-order mark."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from ggtool import system
from ggtool.errors import GgtoolError, RequestError

MAX_CHARACTERS = 1 << 25
_STDIN = "standard input"
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")  # as `surrogateescape` reads such bytes


def argument_text(flag: str, value: str) -> str:
    try:
        return os.fsencode(value).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise GgtoolError(f"{flag} is not UTF-8 text: {error.reason}") from None


@contextmanager
def _opened(path: str | Path | None, newline: str | None, errors: str = "strict") -> Iterator[TextIO]:
    source = sys.stdin.fileno() if path is None else system.expand_home(path)
    try:
        with open(source, encoding="utf-8-sig", errors=errors, newline=newline, closefd=path is not None) as file:
            yield file
    except UnicodeDecodeError as error:
        raise _not_text(path, error.reason) from None


def _not_text(path: str | Path | None, reason: str) -> GgtoolError:
    return GgtoolError(f"{path or _STDIN} is not UTF-8 text ({reason}); save it as UTF-8, and not as UTF-16 or ANSI")


def _checked(path: str | Path | None, text: str, max_characters: int) -> str:
    if "\0" in text[:2]:  # UTF-16 with no byte-order mark can be valid UTF-8
        raise _not_text(path, "it has NUL characters")
    if 0 <= max_characters < len(text):
        raise GgtoolError(f"{path or _STDIN} is longer than the limit of {max_characters:,} characters")
    return text


def read_typed_file(path: str | Path | None, newline: str | None = None, max_characters: int | None = None) -> str:
    """Read a file, or with None standard input. A limit of -1 is none.

    `newline` is that of `open`: by default each line end reads as \\n.
    """
    limit = MAX_CHARACTERS if max_characters is None else max_characters
    with _opened(path, newline) as file:
        return _checked(path, file.read(limit + (limit >= 0)), limit)


def read_typed_lines(path: str | Path | None) -> Iterator[str]:
    """Yield each line as it arrives, without the space around it."""
    with _opened(path, None) as file:
        while line := file.readline(MAX_CHARACTERS + 1):
            yield _checked(path, line, MAX_CHARACTERS).removeprefix("\ufeff").strip()  # `cat` leaves each file's mark


def read_each_line(path: str | Path | None) -> Iterator[str | RequestError]:
    """Like `read_typed_lines`, but yield an error in place of a line that cannot be read, and go on."""
    with _opened(path, None, "surrogateescape") as file:
        line = file.readline(MAX_CHARACTERS + 1)
        if "\0" in line[:4] or line.startswith(("\udcff\udcfe", "\udcfe\udcff")):
            raise _not_text(path, "it starts as UTF-16 or a binary file does")
        while line:
            if len(line) > MAX_CHARACTERS:
                yield RequestError("input", f"it is longer than the limit of {MAX_CHARACTERS:,} characters")
                while line and not line.endswith("\n"):
                    line = file.readline(MAX_CHARACTERS)
            elif _NOT_UTF8.search(line):
                yield RequestError(
                    "input", "it is not UTF-8 text, or has a NUL; save the file as UTF-8, and not as ANSI"
                )
            else:
                yield line.removeprefix("\ufeff").strip()
            line = file.readline(MAX_CHARACTERS + 1)
