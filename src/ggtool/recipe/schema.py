"""Every setting, once. Each is a recipe key and, with dashes for underscores, a flag."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ggtool.engine.settings import EngineSettings
from ggtool.recipe.engine_keys import EngineKeys
from ggtool.recipe.image_keys import ImageKeys
from ggtool.recipe.model_keys import ModelKeys
from ggtool.recipe.server_keys import ServerKeys

if TYPE_CHECKING:
    from ggtool.formats.gguf_read import Gguf


@dataclass(frozen=True)
class Settings(ServerKeys, ImageKeys, EngineKeys, ModelKeys):
    def engine(self, encoder: "Gguf | None" = None) -> EngineSettings:
        images = self.image_settings(encoder) if encoder else None
        return replace(super().engine(), max_prefill_rows=self.batch_size, images=images)


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")
