"""The name and version of a saved conversation's format. The terminal and the chat page write it."""

from collections.abc import Mapping

from ggtool.errors import shortened

FORMAT, VERSION = "ggtool conversation", 1


def check_version(document: Mapping[str, object]) -> None:
    if (version := document.get("version")) != VERSION:
        raise ValueError(f"its version is {shortened(repr(version), 20)}, and this ggtool reads {VERSION}")
