"""Output files that exist whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

from ggtool import system
from ggtool.errors import GgtoolError
from ggtool.progress import format_bytes

PART_PATTERN = ".ggtool-*.part"


def existing_part(path: Path) -> Path:
    """Return the nearest folder that exists, and so the disk that `path` will be on."""
    path = path.resolve()
    return next(folder for folder in (path, *path.parents) if folder.is_dir())


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(existing_part(folder)).free


def require_space(label: object, folder: Path, n_bytes: int) -> None:
    if (n_free := free_bytes(folder)) < n_bytes:
        raise GgtoolError(
            f"{label}: no space: it needs {format_bytes(n_bytes)}, and the disk has {format_bytes(n_free)}"
        )


def refuse_to_replace(path: Path, inputs: Iterable[Path]) -> None:
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise GgtoolError(f"{path}: the output would overwrite an input; choose another name")


def check_target(path: Path, n_bytes: int, inputs: Iterable[Path]) -> None:
    if path.exists() and not path.is_file():
        raise GgtoolError(f"{path}: the output must be a regular file")
    refuse_to_replace(path, inputs)
    if not path.parent.is_dir():
        raise GgtoolError(f"{path}: the folder {path.parent} does not exist")
    require_space(path, path.resolve().parent, n_bytes)


@contextmanager
def whole_or_nothing(path: Path, n_bytes: int, inputs: Iterable[Path], is_private: bool = False) -> Iterator[BinaryIO]:
    """Open a file of about `n_bytes` that becomes `path` only if the block ends without an error.

    On Linux it has no name until it is whole, so even SIGKILL leaves nothing behind. Others cannot read it if it
    `is_private`, or if they could not read the file that it replaces.
    """
    check_target(path, n_bytes, inputs)
    target = path.resolve()
    temporary = target.with_name(PART_PATTERN.replace("*", secrets.token_hex(6)))
    try:
        mode = 0o600 if is_private else 0o666 & (target.stat().st_mode | 0o600 if target.exists() else 0o666)
        unnamed = system.open_unnamed(target.parent, mode)
        opener = partial(os.open, mode=mode)
        with open(temporary, "xb", opener=opener) if unnamed is None else os.fdopen(unnamed, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed is not None:
                system.name_unnamed(unnamed, temporary)
        system.replace_file(temporary, target)
    except OSError as error:
        hint = "; another program may be using the file" * system.is_in_use(error)
        raise GgtoolError(f"{path}: not written: {error}{hint}") from error
    finally:
        temporary.unlink(missing_ok=True)


def remove_folder(folder: Path) -> None:
    """Remove a cache folder, notes last. If Windows refuses a file in use, the rest can still be listed and removed."""
    for path in folder.iterdir():
        if path.suffix != ".json" and not path.is_dir():
            path.unlink()
    shutil.rmtree(folder)
