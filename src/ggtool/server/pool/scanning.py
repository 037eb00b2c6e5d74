"""Finds and names the models below a folder: a plain one, LM Studio's, or the Hugging Face cache."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ggtool.hub.companions import is_companion, is_encoder

_WEIGHTS = re.compile(r"(.+?)(?:-(\d{5})-of-\d{5})?\.gguf", re.IGNORECASE)
_HUB_REPOSITORY = re.compile(r"models--(.+?)--(.+)")
_MAX_DEPTH = 3  # PUBLISHER/REPO/TYPE


def normalized(name: str) -> str:
    """Return a name with its accents composed. macOS may store them apart, and keyboards do not."""
    return unicodedata.normalize("NFC", name)


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def _ggufs_among(paths: Iterable[Path]) -> dict[str, Path]:
    """Return the GGUF files by name. A model in shards is known by its first."""
    found = ((_WEIGHTS.fullmatch(path.name), path) for path in paths)
    return {name[1]: path for name, path in found if name and int(name[2] or 1) == 1 and path.is_file()}


def _weights_among(paths: Iterable[Path]) -> dict[str, Path]:
    return {name: path for name, path in _ggufs_among(paths).items() if not is_companion(path)}


def encoder_beside(weights: Path) -> Path | None:
    """Return the smallest image encoder in the same folder."""
    encoders = filter(is_encoder, _ggufs_among(_entries(weights.parent)).values())
    return min(encoders, key=lambda path: path.stat().st_size, default=None)


def _named(folder_name: str, weights: dict[str, Path]) -> dict[str, Path]:
    """Name a subfolder's models. If it holds only one, that takes the subfolder's name."""
    return {folder_name if len(weights) == 1 else f"{folder_name}/{name}": path for name, path in weights.items()}


def _in_snapshots(repository: Path) -> list[Path]:
    """List the files of a repository in the hub's cache, with those of `main` and then of the newest commit last."""
    main = ""
    with suppress(FileNotFoundError):
        main = (repository / "refs/main").read_text("ascii", "replace").strip()
    snapshots = sorted(_entries(repository / "snapshots"), key=lambda path: (path.name == main, path.stat().st_mtime))
    return [path for snapshot in snapshots for path in sorted(snapshot.rglob("*"))]


def _weights_below(folder: Path, name: str, depth: int) -> dict[str, Path]:
    try:
        if repository := _HUB_REPOSITORY.fullmatch(folder.name):
            return _named("/".join(repository.groups()), _weights_among(_in_snapshots(folder)))
        paths, found = _entries(folder), dict[str, Path]()
        for path in (path for path in paths if depth < _MAX_DEPTH and path.is_dir()):
            found |= _weights_below(path, f"{name}/{path.name}", depth + 1)
        return found | _named(name, _weights_among(paths))
    except OSError:  # such as lost+found
        return {}


def _by_usable_name(paths: dict[str, Path]) -> dict[str, Path]:
    """Leave out names with control characters, or bytes that are not text: none could be listed or asked for."""
    usable = (name for name in paths if not {"Cc", "Cs"} & set(map(unicodedata.category, name)))
    return {normalized(name): paths[name] for name in usable}


def scan(folder: Path) -> tuple[dict[str, Path], dict[str, Path]]:
    """Return the weights and the recipes, by name. Raises OSError."""
    paths, weights = _entries(folder), dict[str, Path]()
    for path in filter(Path.is_dir, paths):
        weights |= _weights_below(path, path.name, 1)
    recipes = {path.stem: path for path in paths if path.suffix.lower() == ".toml" and path.is_file()}
    return _by_usable_name(weights | _weights_among(paths)), _by_usable_name(recipes)
