"""The tiny encoder's recorded values, and image files."""

import base64
import io

import numpy as np
from PIL import Image

from ggtool.formats.images import ImageReader
from support.files import DATA, IMAGES

GOLDEN = dict(np.load(DATA / "bonsai-tiny-mmproj.npz"))
FILES = {name: path.read_bytes() for name, path in IMAGES.items()}


def read_image(file, min_rows=8, max_rows=4096):
    return ImageReader(32, min_rows, max_rows).read("it", file)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def noise(seed, width=96, height=96):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def as_base64(file):
    return base64.b64encode(file).decode()


def data_url(file):
    return f"data:image/png;base64,{as_base64(file)}"
