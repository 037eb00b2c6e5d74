"""Say what a file is when it is not the model it should be."""

from pathlib import Path

from ggtool.errors import GgtoolError

_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer, not the model; run `git lfs pull` or download the file itself",
    b"<!doctype": "an HTML page, not the model; download the file from its raw link",
    b"<html": "an HTML page, not the model; download the file from its raw link",
    b"<?xml": "a server's XML reply, not the model; download it again",
    b"pk\x03\x04": "a zip archive or PyTorch checkpoint; only GGUF and safetensors are read",
}


def first_bytes(path: Path) -> bytes:
    """The start of a file. Refuses what a failed download leaves in a model's place."""
    if path.is_dir():
        raise GgtoolError(f"{path}: is a folder, not a model file")
    if not path.exists():
        raise GgtoolError(f"{path}: no such file")
    if not path.is_file():
        raise GgtoolError(f"{path}: is not a regular file")
    with path.open("rb") as file:
        start = file.read(256)
    if not start:
        raise GgtoolError(f"{path}: the file is empty")
    for prefix, cause in _IMPOSTORS.items():
        if start.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith(prefix):
            raise GgtoolError(f"{path}: this is {cause}")
    return start


def is_safetensors(path: Path) -> bool:
    """Whether `path` is a safetensors file, the index of its shards, or a folder."""
    if path.is_dir() or path.suffix == ".json":
        return True
    start = first_bytes(path)
    return not start.startswith(b"GGUF") and (start[8:9] == b"{" or path.suffix == ".safetensors")
