"""Sources: a path, or `hf:OWNER/REPO[/FILE][@REV]` for a file or folder on the Hugging Face hub.

`hf:OWNER/REPO:QUANT` picks a GGUF file by the type in its name, as llama.cpp does. A short name stands for a
published file at one commit, with one hash.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from ggtool import system
from ggtool.errors import GgtoolError, nearest
from ggtool.formats.gguf_read import shard_paths
from ggtool.formats.output import whole_or_nothing
from ggtool.formats.tensors import StoredTensor
from ggtool.hub import client
from ggtool.hub.companions import is_companion
from ggtool.hub.published import PUBLISHED
from ggtool.hub.remote_file import hub_folder
from ggtool.hub.remote_path import HubPath, Repository

PREFIX = "hf:"
_SOURCE = re.compile(r"hf:(\w[\w.-]*/[\w.-]+)(?:/(.*?)|:([\w.-]+))?/?(?:@([^@]+))?")
_PASTED = re.compile(  # from a browser, or as Ollama writes it
    r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/(?P<repository>[\w.-]+/[\w.:-]+)"
    r"(?:/(?:blob|resolve|tree)/(?P<revision>[^/?#]+)(?P<name>/[^?#]+?)?)?/?(?:[?#].*)?"
)
_CHECKPOINT_FILES = ("*.safetensors", "*.json", "chat_template.jinja")


@dataclass(frozen=True)
class _Address:
    source: str
    repository: str
    name: str  # of a file or folder in it, or empty
    revision: str
    quant: str


def _parse(source: str) -> _Address:
    match = _SOURCE.fullmatch(source)
    if not match or not all(client.is_plain_name(part) for part in match.groups() if part):
        raise GgtoolError(f"{source}: a hub source is written hf:OWNER/REPO[/FILE][@REV]")
    return _Address(source, match[1], match[2] or "", match[4] or "main", match[3] or "")


def repository_of(source: str) -> str:
    return _parse(source).repository


def beside(source: str, name: str) -> str:
    """Return the source of the file `name` in the same repository and revision."""
    return f"{PREFIX}{repository_of(source)}/{name}" + "".join(source.partition("@")[1:])


def _pinned(address: _Address) -> Repository | None:
    """Return a published file's repository with our own hash, to which mirrors and other tools' copies are held."""
    for model in PUBLISHED.values():
        is_in_it = (address.repository, address.revision) == (model.repository, model.commit)
        if is_in_it and (blob := model.blobs.get(address.name)):
            return Repository(address.source, model.repository, model.commit, blobs={address.name: blob})
    return None


def _check_pin(source: str, offered: client.Blob, pinned: client.Blob) -> None:
    if offered.n_bytes != pinned.n_bytes or (len(offered.etag) == len(pinned.etag) and offered != pinned):
        raise GgtoolError(
            f"{source}: the hub offers another file, {offered.etag} of {offered.n_bytes:,} bytes, and not "
            f"{pinned.etag} of {pinned.n_bytes:,}; check HF_ENDPOINT and any proxy"
        )


def _ask_hub(address: _Address) -> Repository:
    source, name = address.source, address.name
    if PurePosixPath(name).suffix and (found := client.find_file(source, address.repository, address.revision, name)):
        if (pinned := _pinned(address)) and (blob := pinned.blobs[name]):
            _check_pin(source, found[1], blob)
            return pinned
        return Repository(source, address.repository, found[0], blobs={name: found[1]})
    commit, listing = client.list_files(source, address.repository, address.revision)
    repository = Repository(source, address.repository, commit, listing)
    if not listing:
        raise GgtoolError(f"{source}: the repository is empty")
    if not repository.path(name).exists():
        raise GgtoolError(f"{source}: the repository has no such file; the nearest is {nearest(name, listing)}")
    return repository


def _in_hub_cache(address: _Address) -> Path | None:
    """Return the file in the hub's cache, whichever tool downloaded it."""
    folder, commit = hub_folder(address.repository), address.revision
    with suppress(FileNotFoundError):
        commit = (folder / "refs" / address.revision).read_text()
    path = folder / "snapshots" / commit / address.name
    return path if path.exists() else None


def _models_among(files: list[Path]) -> list[Path]:
    """Leave out the companions, unless they are all that there is, as in a drafter's own repository."""
    return [file for file in files if not is_companion(file)] or files


def _file_of_type(folder: Path, address: _Address) -> Path | None:
    """Find the GGUF file with the type in its name. `latest` is Q4_K_M, or else the first."""
    if isinstance(folder, HubPath):
        names = folder.repository.listing
    else:
        names = [file.relative_to(folder).as_posix() for file in folder.rglob("*")]
    files = {folder / name: name for name in sorted(names) if name.endswith(".gguf")}
    names = [files[file] for file in _models_among(list(files))]
    is_latest = address.quant == "latest"
    wanted = re.compile(rf"(?<![^-._/]){re.escape('Q4_K_M' if is_latest else address.quant)}[-./]", re.IGNORECASE)
    if found := [name for name in names if wanted.search(name)] or names * is_latest:
        return folder / found[0]
    if not is_latest:
        raise GgtoolError(
            f"{address.source}: no GGUF file has {address.quant} in its name; it holds {', '.join(names)}"
        )
    return None


def _model_in(path: Path, source: str) -> Path:
    """Return the model that a path means. A folder stands for its checkpoint, or else for its only GGUF model."""
    if path.is_dir() and (address := _parse(source)).quant and (file := _file_of_type(path, address)):
        return file
    if not path.is_dir() or any(path.glob("*.safetensors")):
        return path
    models = _models_among(sorted({shard_paths(file)[0] for file in path.glob("*.gguf")}))
    if len(models) == 1:
        return models[0]
    if not models:
        raise GgtoolError(f"{source}: it holds no GGUF or safetensors file; if they are in a folder, name that")
    names = ", ".join(model.name for model in models)
    raise GgtoolError(f"{source}: it holds {len(models)} models, so name one as hf:OWNER/REPO/FILE: {names}")


def spelt_out(source: str, folder: Path = Path()) -> str:
    """Return the source that a short name or a pasted address means, unless `folder` holds a model of that name."""
    if model := PUBLISHED.get(source.lower()):
        meant = model.source
    elif pasted := _PASTED.fullmatch(source):
        revision = "" if pasted["revision"] in (None, "main") else f"@{pasted['revision']}"
        meant = unquote(f"{PREFIX}{pasted['repository']}{pasted['name'] or ''}{revision}")
    else:
        return source
    path = folder / source
    return source if path.is_file() or any(path.glob("*.safetensors")) else meant


def _local(source: str) -> Path:
    """Return a local path. For a missing one that looks like a name on the hub, give the right spelling."""
    path = system.expand_home(source)
    if not path.exists():
        if re.match(r"https?://", source):
            raise GgtoolError(f"{source}: only files on huggingface.co are fetched; download it, and name the file")
        if re.fullmatch(r"bonsai[\w.-]*(?<!\.gguf)", path.name, re.IGNORECASE):
            raise GgtoolError(f"{source}: no such file; the short names are {' and '.join(PUBLISHED)}")
        if _SOURCE.fullmatch(PREFIX + source) and not Path(path.parts[0]).exists():
            raise GgtoolError(f"{source}: no such file; for a repository on the hub, write {PREFIX}{source}")
    return path


def of_hf_flag(repository: str, file: str | None = None) -> str:
    """Return the source that llama.cpp means by `-hf OWNER/REPO[:QUANT]` and `--hf-file`."""
    repository = spelt_out(repository).removeprefix(PREFIX)
    name, _, quant = repository.partition(":")
    if name.count("/") > 1 or "@" in name:
        return PREFIX + repository
    return f"{PREFIX}{name}/{file}" if file else f"{PREFIX}{name}:{quant or 'latest'}"


def locate(source: str) -> Path:
    """Return a path to read `source` by. Nothing is downloaded: a remote path fetches the bytes that are read."""
    if not (source := spelt_out(source)).startswith(PREFIX):
        return _local(source)
    address = _parse(source)
    known = Repository.recall(source, address.repository)
    try:
        repository = _ask_hub(address)
    except client.UnreachableError:
        known = known or (_pinned(address) if _in_hub_cache(address) else None)
        if path := downloaded(source) or (known.path(address.name) if known else _in_hub_cache(address)):
            return _model_in(path, source)
        raise
    if known and known.commit == repository.commit:
        repository = known
    else:
        repository.remember()
    return _model_in(repository.path(address.name), source)


def _files_of(path: HubPath) -> list[HubPath]:
    """List every file that it takes to use `path`."""
    from ggtool.formats.safetensors import safetensors_paths

    paths: list[Path]
    if path.is_dir():
        paths = [file for pattern in _CHECKPOINT_FILES for file in path.glob(pattern)]
    elif path.name.endswith((".safetensors", ".safetensors.index.json")):
        paths = [path, *safetensors_paths(path), path.with_name("config.json")]
    else:
        paths = shard_paths(path)
    return [file for file in dict.fromkeys(paths) if isinstance(file, HubPath) and file.exists()]


def download(path: Path) -> Path:
    """Make a path from `locate` local. A remote file is downloaded into the hub's cache, and checked."""
    if not isinstance(path, HubPath):
        return path
    repository, address = path.repository, _parse(path.repository.source)
    files = [str(file.hub_file.download()) for file in _files_of(path)]
    folder, entry = hub_folder(repository.name), Repository.entry_of(address.source)
    local = folder / "snapshots" / repository.commit / path.name_in_repository
    if address.revision != repository.commit:
        reference = folder / "refs" / address.revision
        reference.parent.mkdir(parents=True, exist_ok=True)
        with whole_or_nothing(reference, 0, ()) as file:
            file.write(repository.commit.encode())
    with entry.writing(address.source):
        entry.write_note("downloaded", {"path": str(local), "files": files})
    return local


def downloaded(source: str) -> Path | None:
    """Return where `download` last put a source, if all of it is still there. This asks the hub nothing."""
    note = Repository.entry_of(source).read_note("downloaded")
    return Path(note["path"]) if note and all(Path(file).exists() for file in note["files"]) else None


def local_path(source: str) -> Path:
    return download(locate(source))


def bytes_to_download(path: Path) -> int:
    files = [file.hub_file for file in _files_of(path)] if isinstance(path, HubPath) else []
    return sum(file.bytes_to_fetch([range(file.blob.n_bytes)]) for file in files)


def _remote_spans(tensors: Iterable[StoredTensor]) -> dict[HubPath, list[range]]:
    spans = defaultdict(list)
    for tensor in tensors:
        if isinstance(tensor.path, HubPath):
            spans[tensor.path].append(range(tensor.offset, tensor.offset + tensor.n_bytes))
    return spans


def bytes_to_fetch(tensors: Iterable[StoredTensor]) -> int:
    return sum(path.hub_file.bytes_to_fetch(spans) for path, spans in _remote_spans(tensors).items())


def fetch(tensors: Iterable[StoredTensor]) -> None:
    """Get the bytes of those that are remote, so that reading them makes no more requests."""
    for path, spans in _remote_spans(tensors).items():
        path.hub_file.fetch(spans)
