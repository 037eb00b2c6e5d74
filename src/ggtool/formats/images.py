"""Decodes an image file to the pixels that an encoder takes."""

import hashlib
import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ggtool.errors import RequestError
from ggtool.progress import format_bytes

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGE_BYTES = 32_000_000
MAX_IMAGE_PIXELS = 64_000_000
_MAX_METADATA_BYTES = 64 << 20  # in a PNG, once inflated. Editors write megabytes of XMP
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
_ORIENTATION = 0x112  # an EXIF tag
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


@dataclass(frozen=True)
class Picture:
    """An image file that is known to decode. Each cell of its grid becomes one row of the prompt."""

    file: bytes
    grid: tuple[int, int]  # height and width
    cell_size: int
    digest: bytes  # of its grid and pixels
    # Its pixels, if it is new. Most are in a conversation's past, which the engine has cached and will not encode.
    decoded: NDArray[np.uint8] | None = field(default=None, compare=False)

    @property
    def n_rows(self) -> int:
        return math.prod(self.grid)

    def pixels(self) -> NDArray[np.uint8]:
        """Return its pixels at their final size, as [y, x, RGB]."""
        if self.decoded is not None:
            return self.decoded
        return _resized(_upright_on_white(_open(self.file)), self.grid, self.cell_size)


def pixels_of(_: object, picture: Picture) -> NDArray[np.uint8]:
    """Decode a picture, as the task of a worker process."""
    return picture.pixels()


def _open(file: bytes) -> "Image":
    """Open an image, which reads only its header."""
    from PIL import Image, PngImagePlugin

    # Pillow refuses twice its limit as soon as it has a size, before any decoder takes memory.
    Image.MAX_IMAGE_PIXELS = MAX_IMAGE_PIXELS // 2
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = _MAX_METADATA_BYTES
    warnings.filterwarnings("ignore", module=r"PIL\.")
    return Image.open(io.BytesIO(file), formats=_FORMATS)


def _upright_on_white(image: "Image") -> "Image":
    """Decode the first frame to RGB, turned as its EXIF data says and laid on white."""
    from PIL import Image

    image.load()
    turn = None
    with suppress(Exception):  # the pixels are good, whatever is wrong with the metadata
        turn = _TURNS.get(image.getexif().get(_ORIENTATION, 1))
    # Each step makes a copy of up to 256 MB, so none is taken without need.
    if turn:
        image = image.transpose(Image.Transpose[turn])
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        values = np.asarray(image)
        is_clear = values == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(is_clear, np.uint8(255), (values >> 8).astype(np.uint8)))
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _resized(image: "Image", grid: tuple[int, int], cell_size: int) -> NDArray[np.uint8]:
    from PIL.Image import Resampling

    return np.asarray(image.resize((grid[1] * cell_size, grid[0] * cell_size), Resampling.BICUBIC))


@contextmanager
def _checking(name: str, file: bytes) -> Iterator[None]:
    """Refuse a file that is too large, or that Pillow fails on inside the block."""
    from PIL import UnidentifiedImageError
    from PIL.Image import DecompressionBombError

    if len(file) > MAX_IMAGE_BYTES:
        raise RequestError(name, f"the image is larger than the limit of {format_bytes(MAX_IMAGE_BYTES)}")
    try:
        yield
    except DecompressionBombError:
        raise RequestError(name, f"the image has more than the limit of {MAX_IMAGE_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise RequestError(name, "it is not a PNG, JPEG, GIF or WebP image") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        raise RequestError(name, f"the image is damaged: {error}") from None


@dataclass(frozen=True)
class ImageReader:
    """Decodes image files and scales them for one encoder."""

    cell_size: int
    min_rows: int
    max_rows: int

    def grid_of(self, height: int, width: int) -> tuple[int, int]:
        """Return the grid nearest to the image's own size that is within the limits."""
        sides = (height / self.cell_size, width / self.cell_size)
        grid = [max(1, round(side)) for side in sides]
        if math.prod(grid) > self.max_rows:
            grid = [max(1, math.floor(side / math.sqrt(math.prod(sides) / self.max_rows))) for side in sides]
        elif math.prod(grid) < self.min_rows:
            grid = [math.ceil(side * math.sqrt(self.min_rows / math.prod(sides))) for side in sides]
        # A sliver, or limits that lie close together, can still be over. The longer side gives way.
        shorter = min(*grid, math.isqrt(self.max_rows))
        longer = min(max(grid), self.max_rows // shorter)
        return (longer, shorter) if height > width else (shorter, longer)

    def read(self, name: str, file: bytes) -> Picture:
        """Decode a file. An error gives it that `name`, and one for a limit comes before any decoding."""
        with _checking(name, file):
            image = _upright_on_white(_open(file))
            grid = self.grid_of(image.height, image.width)
            pixels = _resized(image, grid, self.cell_size)
        digest = hashlib.sha256(repr(grid).encode() + pixels.tobytes()).digest()
        return Picture(file, grid, self.cell_size, digest, pixels)

    def measure(self, name: str, file: bytes) -> Picture:
        """Read only a file's header, which is enough to count its rows. The picture may not decode."""
        with _checking(name, file):
            width, height = _open(file).size
        return Picture(file, self.grid_of(height, width), self.cell_size, hashlib.sha256(file).digest())
