"""Every setting, once. Each is a recipe key and, with dashes for underscores, a flag."""

from dataclasses import dataclass

from ggtool.recipe.engine_keys import EngineKeys
from ggtool.recipe.model_keys import ModelKeys
from ggtool.recipe.server_keys import ServerKeys


@dataclass(frozen=True)
class Settings(ServerKeys, EngineKeys, ModelKeys):
    pass


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")
