"""Settings of the image encoder."""

from dataclasses import dataclass, replace
from typing import Annotated, Self

from annotated_types import Interval
from pydantic import BeforeValidator

from ggtool.engine.settings import ImageSettings
from ggtool.errors import GgtoolError
from ggtool.recipe.setting import Text, setting

# llama-server spells "the default" as -1.
_Rows = Annotated[
    Annotated[int, Interval(ge=1, le=16384)] | None, BeforeValidator(lambda n: None if str(n).strip() == "-1" else n)
]
DEFAULT_MIN_ROWS = 8


@dataclass(frozen=True)
class ImageKeys:
    vision: bool = setting(False, "Images", "Read images, with the encoder that is published beside the model.")
    mmproj: Text | None = setting(
        None, "Images", "Read images, with this encoder: a GGUF file, or hf:OWNER/REPO/FILE.", "-mm", is_path=True
    )
    mmproj_offload: bool = setting(True, "Images", "Encode on the GPU, if the KV cache leaves room there.")
    image_min_tokens: _Rows = setting(
        None, "Images", f"Enlarge an image that has fewer tokens. Default: {DEFAULT_MIN_ROWS}."
    )
    image_max_tokens: _Rows = setting(
        None, "Images", f"Shrink an image that has more tokens. Default: {ImageSettings.max_rows}."
    )

    def image_rows(self) -> tuple[int, int]:
        """Return the fewest and the most tokens of an image. A limit that is given moves the other's default."""
        least, most = self.image_min_tokens, self.image_max_tokens
        if least and most and least > most:
            raise GgtoolError(f"--image-min-tokens {least} is above --image-max-tokens {most}")
        most = most or max(least or 0, ImageSettings.max_rows)
        return least or min(most, DEFAULT_MIN_ROWS), most

    def text_only(self) -> Self:
        """Return the settings with no encoder, for work that reads no image."""
        return replace(self, vision=False, mmproj=None)
