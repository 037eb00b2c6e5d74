"""From an image file to the pixels that an encoder takes."""

import hashlib
import io
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ggtool.errors import RequestError
from ggtool.progress import format_bytes

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGE_BYTES = 32_000_000
MAX_IMAGE_PIXELS = 64_000_000
MAX_IMAGES = 256  # in one prompt
MAX_TOTAL_PIXELS = 1_000_000_000
MAX_DECODED_BYTES = 64 << 20  # of pixels that one prompt carries to the engine
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
_N_REMEMBERED = 4096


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
    from PIL import Image

    # Pillow refuses twice its limit as soon as it has a size, before any decoder takes memory.
    Image.MAX_IMAGE_PIXELS = MAX_IMAGE_PIXELS // 2
    warnings.filterwarnings("ignore", module=r"PIL\.")
    return Image.open(io.BytesIO(file), formats=_FORMATS)


def _upright_on_white(image: "Image") -> "Image":
    """Decode the first frame to RGB, turned as its EXIF data says and laid on white."""
    from PIL import Image, ImageOps

    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        values = np.asarray(image)
        is_clear = values == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(is_clear, np.uint8(255), (values >> 8).astype(np.uint8)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _resized(image: "Image", grid: tuple[int, int], cell_size: int) -> NDArray[np.uint8]:
    from PIL.Image import Resampling

    return np.asarray(image.resize((grid[1] * cell_size, grid[0] * cell_size), Resampling.BICUBIC))


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    from PIL import UnidentifiedImageError
    from PIL.Image import DecompressionBombError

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


def _check_limits(files: Mapping[str, bytes]) -> None:
    n_pixels = 0
    for index, (name, file) in enumerate(files.items()):
        if index == MAX_IMAGES:
            raise RequestError(name, f"a prompt may have at most {MAX_IMAGES} images")
        if len(file) > MAX_IMAGE_BYTES:
            raise RequestError(name, f"the image is larger than the limit of {format_bytes(MAX_IMAGE_BYTES)}")
        with _blaming(name):
            n_pixels += math.prod(_open(file).size)
        if n_pixels > MAX_TOTAL_PIXELS:
            raise RequestError(name, f"with this image the prompt passes the limit of {MAX_TOTAL_PIXELS:,} pixels")


class ImageReader:
    """Decodes image files and scales them for one encoder."""

    def __init__(self, cell_size: int, min_rows: int, max_rows: int) -> None:
        self.cell_size, self.min_rows, self.max_rows = cell_size, min_rows, max_rows
        # By a file's hash, its grid and digest: a client sends every image again with each turn.
        self._known: dict[bytes, tuple[tuple[int, int], bytes]] = {}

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

    def _picture(self, file: bytes) -> Picture:
        pixels = None
        if (known := self._known.pop(key := hashlib.sha256(file).digest(), None)) is None:
            image = _upright_on_white(_open(file))
            grid = self.grid_of(image.height, image.width)
            pixels = _resized(image, grid, self.cell_size)
            known = grid, hashlib.sha256(repr(grid).encode() + pixels.tobytes()).digest()
        self._known[key] = known
        if len(self._known) > _N_REMEMBERED:
            del self._known[next(iter(self._known))]
        return Picture(file, known[0], self.cell_size, known[1], pixels)

    def read(self, files: Mapping[str, bytes]) -> dict[str, Picture]:
        """Read a prompt's images, each by the name that an error gives it. Limits are checked before any decoding."""
        _check_limits(files)
        pictures, n_bytes = {}, 0
        for name, file in files.items():
            with _blaming(name):
                picture = self._picture(file)
            n_bytes += 0 if picture.decoded is None else picture.decoded.nbytes
            pictures[name] = picture if n_bytes <= MAX_DECODED_BYTES else replace(picture, decoded=None)
        return pictures
