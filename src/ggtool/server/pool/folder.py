"""The models in `--models-dir`, and the settings of each."""

import logging
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ggtool import system
from ggtool.errors import GgtoolError
from ggtool.formats.metadata import string
from ggtool.recipe.files import load_recipe, with_flags
from ggtool.recipe.schema import Settings
from ggtool.server.errors import StatusError
from ggtool.server.pool.model import Model
from ggtool.server.pool.protocol import Launch

log = logging.getLogger(__name__)

_WEIGHTS = re.compile(r"(.+?)(?:-(\d{5})-of-\d{5})?\.gguf", re.IGNORECASE)
_DRAFTER = re.compile(r"(mtp|dflash|dspark)-", re.IGNORECASE)  # the names that llama-server passes over
_ENCODER_KEY = string("clip").encode("general.architecture")  # writers put that key first
_MAX_NAME_SHOWN = 100
# These are about the port, which the models share.
_SERVERS_OWN = {
    *("host", "port", "api_prefix", "ssl_cert_file", "ssl_key_file", "webui", "metrics", "slots", "drain_timeout"),
    *("api_key", "api_key_file", "cors_origins", "allowed_hosts", "alias", "models_dir", "models_max"),
    "models_autoload",
}


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def _ggufs_among(paths: list[Path]) -> dict[str, Path]:
    """Return the GGUF files by name. A model in shards is known by its first."""
    found = ((_WEIGHTS.fullmatch(path.name), path) for path in paths)
    return {name[1]: path for name, path in found if name and int(name[2] or 1) == 1 and path.is_file()}


def _is_encoder(path: Path) -> bool:
    """Tell an image encoder without parsing the header, which for a model would hold up every reply."""
    if "mmproj" in path.name.lower():
        return True
    with suppress(OSError), path.open("rb") as file:  # or else its load will say what is wrong
        return _ENCODER_KEY in file.read(4096)
    return False


def _weights_among(paths: list[Path]) -> dict[str, Path]:
    return {name: path for name, path in _ggufs_among(paths).items() if not (_DRAFTER.match(name) or _is_encoder(path))}


def _encoder_beside(weights: Path) -> Path | None:
    """Return the smallest image encoder in the same folder."""
    encoders = filter(_is_encoder, _ggufs_among(_entries(weights.parent)).values())
    return min(encoders, key=lambda path: path.stat().st_size, default=None)


def _weights_below(folder: Path) -> dict[str, Path]:
    """Return a subfolder's models by name. If it holds only one, that takes the subfolder's name."""
    try:
        found = _weights_among(_entries(folder))
    except OSError:  # such as lost+found
        return {}
    return {folder.name if len(found) == 1 else f"{folder.name}/{name}": path for name, path in found.items()}


class Folder:
    """The folder of models. It is read again for each listing, load and unknown name, so files may come and go."""

    def __init__(self, settings: Settings, flags: dict[str, Any], is_auto: bool = False) -> None:
        """`flags` are the settings that the command line gave, which win over a model's recipe."""
        self._settings, self._flags, self._is_auto = settings, flags, is_auto
        self._path = system.expand_home(settings.models_dir or "").absolute()
        self._models: dict[str, Model] = {}

    def _scan(self) -> tuple[dict[str, Path], dict[str, Path]]:
        """Return the weights and the recipes, by name."""
        try:
            paths = _entries(self._path)
        except OSError as error:
            raise GgtoolError(f"--models-dir {self._path}: {error.strerror}") from None
        below = {name: file for path in paths if path.is_dir() for name, file in _weights_below(path).items()}
        recipes = {path.stem: path for path in paths if path.suffix.lower() == ".toml" and path.is_file()}
        return below | _weights_among(paths), recipes

    def _launch_of(self, name: str) -> Launch:
        weights, recipes = self._scan()
        own = load_recipe(str(recipes[name])).settings if name in recipes else {}
        if ignored := sorted(own.keys() & _SERVERS_OWN):
            log.warning("%s: only the server's own settings can give %s", recipes[name], ", ".join(ignored))
        if "model" not in own and name not in weights:
            raise GgtoolError(f"{self._path} has no {name}.gguf, and no {name}.toml that names a model")
        # A recipe that names a model has no use for the head that the server's recipe has for another.
        inherited = vars(self._settings) | ({"head": None} if "model" in own else {})
        has_own_folder = "model" not in own and weights[name].parent != self._path
        if has_own_folder and (own | self._flags).get("vision", True) and (encoder := _encoder_beside(weights[name])):
            own = {"mmproj": str(encoder)} | own
        own = {"model": str(weights.get(name))} | {key: own[key] for key in own.keys() - _SERVERS_OWN}
        flags = self._flags | {"alias": name}
        settings = with_flags(inherited | own, flags)
        return Launch(settings, own | flags if self._is_auto else None)

    def models(self) -> list[Model]:
        """Return every model. One whose file has gone stays for as long as it is loaded."""
        weights, recipes = self._scan()
        # A name that is not text could be neither listed nor asked for.
        names = {name for name in weights | recipes if name.isprintable()}
        for name in names - self._models.keys():
            self._models[name] = Model(name, partial(self._launch_of, name))
        return [model for name, model in sorted(self._models.items()) if name in names or model.process]

    def find(self, name: str | None) -> Model:
        if (model := self._models.get(name or "")) and model.process:
            return model
        known = {model.name: model for model in self.models()}
        if name in known:
            return known[name]
        listed = f"the models are {', '.join(known)}" if known else "--models-dir holds no GGUF or recipe"
        if not name:
            raise StatusError(400, f"model: the request names none; {listed}")
        raise StatusError(404, f"model: there is no {name[:_MAX_NAME_SHOWN]!r}; {listed}")
