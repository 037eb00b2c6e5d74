"""Settings of the image encoder."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Self

from annotated_types import Interval

from ggtool.engine.settings import MAX_CPU_IMAGE_ROWS, MAX_GPU_IMAGE_ROWS, MIN_IMAGE_ROWS, ImageSettings
from ggtool.errors import GgtoolError
from ggtool.recipe.setting import Text, automatic, setting

if TYPE_CHECKING:
    from ggtool.formats.gguf_read import Gguf

_Rows = Annotated[Annotated[int, Interval(ge=1, le=16384)] | None, automatic(None)]


@dataclass(frozen=True)
class ImageKeys:
    vision: bool = setting(False, "Images", "Accept images, using the encoder published with Bonsai.")
    mmproj: Text | None = setting(None, "Images", "Accept images, using this encoder file.", "-mm", is_path=True)
    mmproj_offload: bool = setting(True, "Images", "Encode images on the GPU, if the model runs there.")
    image_min_tokens: _Rows = setting(None, "Images", f"Enlarge an image of fewer tokens. Default: {MIN_IMAGE_ROWS}.")
    image_max_tokens: _Rows = setting(
        None,
        "Images",
        f"Shrink an image of more tokens. Default: {MAX_GPU_IMAGE_ROWS}, or {MAX_CPU_IMAGE_ROWS} on the CPU.",
    )

    def image_settings(self, encoder: "Gguf") -> ImageSettings:
        least, most = self.image_min_tokens, self.image_max_tokens
        if least and most and least > most:
            raise GgtoolError(f"--image-min-tokens {least} is above --image-max-tokens {most}")
        return ImageSettings(encoder, most, least, self.mmproj_offload)

    def text_only(self) -> Self:
        """Return the settings with no encoder, for work that reads no image."""
        return replace(self, vision=False, mmproj=None)
