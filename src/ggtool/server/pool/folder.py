"""The models in `--models-dir`, and the settings of each."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from ggtool import system
from ggtool.errors import GgtoolError, shortened
from ggtool.recipe.files import load_recipe, with_flags
from ggtool.recipe.schema import Settings
from ggtool.server.errors import StatusError
from ggtool.server.pool.description import file_stamp
from ggtool.server.pool.model import Model, Preview
from ggtool.server.pool.protocol import Launch
from ggtool.server.pool.scanning import encoder_beside, normalized, scan

log = logging.getLogger(__name__)

_MAX_NAME, _MAX_NAME_SHOWN = 4096, 100  # no path is longer than the first
# These are about the port, which the models share.
_SERVERS_OWN = {
    *("host", "port", "api_prefix", "ssl_cert_file", "ssl_key_file", "webui", "metrics", "slots", "drain_timeout"),
    *("api_key", "api_key_file", "cors_origins", "allowed_hosts", "alias", "models_dir", "models_max"),
    "models_autoload",
}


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
            return scan(self._path)
        except OSError as error:
            raise GgtoolError(f"--models-dir {self._path}: {error.strerror}") from None

    def _launch_of(self, name: str) -> Launch:
        weights, recipes = self._scan()
        own = load_recipe(str(recipes[name])).settings if name in recipes else {}
        if own.keys() & {"api_key", "api_key_file"} and not (self._settings.api_key or self._settings.api_key_file):
            raise GgtoolError(f"{recipes[name]} asks for a key, and the server has none; start it with --api-key")
        if ignored := sorted(own.keys() & _SERVERS_OWN):
            log.warning("%s: only the server's own settings can give %s", recipes[name], ", ".join(ignored))
        return self._launch_with(name, own, weights)

    def _launch_with(self, name: str, own: dict[str, Any], weights: dict[str, Path]) -> Launch:
        """Return what to load for a model whose recipe gives the settings `own`."""
        if "model" not in own and name not in weights:
            raise GgtoolError(f"{self._path} has no {name}.gguf, and no {name}.toml that names a model")
        # A recipe that names a model has no use for the head that the server's recipe has for another.
        inherited = vars(self._settings) | ({"head": None} if "model" in own else {})
        has_own_folder = "model" not in own and weights[name].parent != self._path
        if has_own_folder and (own | self._flags).get("vision", True) and (encoder := encoder_beside(weights[name])):
            own = {"mmproj": str(encoder)} | own
        own = {"model": str(weights.get(name))} | {key: own[key] for key in own.keys() - _SERVERS_OWN}
        flags = self._flags | {"alias": name}
        settings = with_flags(inherited | own, flags)
        return Launch(settings, own | flags if self._is_auto else None)

    def previews(self) -> dict[str, Preview]:
        """Return what is known of each model before it loads."""
        (weights, recipes), found = self._scan(), {}
        for name in weights | recipes:
            source = "models_dir" if name in weights else "preset"
            try:
                own = load_recipe(str(recipes[name])).settings if name in recipes else {}
                settings = self._launch_with(name, own, weights).settings
                found[name] = Preview(source, settings, file_stamp(settings))
            except (GgtoolError, OSError) as error:  # which its load will report too
                found[name] = Preview(source, problem=str(error))
        return found

    def models(self) -> list[Model]:
        """Return every model. One whose file has gone stays for as long as it is loaded."""
        weights, recipes = self._scan()
        names = weights.keys() | recipes.keys()
        for name in names - self._models.keys():
            self._models[name] = Model(name, partial(self._launch_of, name))
        return [model for name, model in sorted(self._models.items()) if name in names or model.process]

    def find(self, name: str | None) -> Model:
        """Return the model of that name. Ollama's clients add `:latest`, which changes nothing."""
        name = normalized((name or "")[:_MAX_NAME]).removesuffix(":latest")
        if (model := self._models.get(name)) and model.process:
            return model
        known = {model.name: model for model in self.models()}
        if name in known:
            return known[name]
        listed = f"the models are {', '.join(known)}" if known else "--models-dir holds no GGUF or recipe"
        if not name:
            raise StatusError(400, f"model: the request names none; {listed}")
        raise StatusError(404, f"model: there is no {shortened(name, _MAX_NAME_SHOWN)!r}; {listed}")
