"""The header of the 27B with its head, and no weights behind it."""

from flagship import write_flagship


def write_flagship_header(path):
    return write_flagship(path, part="both", content="header")
