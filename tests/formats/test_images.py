"""Reading image files: their size, the ways that they are saved, and what is refused."""

import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps, PngImagePlugin
from support.images import FILES, GOLDEN, noise, read_image, saved

from ggtool.errors import RequestError
from ggtool.formats.images import MAX_IMAGE_BYTES, ImageReader

COLOURS = noise(0, 8, 6).resize((128, 96), Image.Resampling.NEAREST)
GREYS = COLOURS.convert("L")


@pytest.mark.parametrize("name", FILES)
def test_pixels_are_those_of_transformers(name):
    picture = read_image(FILES[name])
    assert picture.grid == tuple(GOLDEN[f"{name}_grid"])
    assert np.array_equal(picture.pixels(), GOLDEN[f"{name}_pixels"])


@pytest.mark.parametrize(
    ("height", "width", "grid"),
    [(80, 144, (2, 4)), (112, 176, (4, 6)), (1, 1, (3, 3)), (1080, 1920, (34, 60)), (2160, 3840, (48, 85))],
)
def test_sides_round_to_even_and_then_keep_to_the_limits(height, width, grid):
    assert ImageReader(32, 8, 4096).grid_of(height, width) == grid


@given(*[st.integers(1, 70_000)] * 2, st.integers(1, 300), st.integers(0, 5000))
def test_no_image_gets_more_than_the_most_rows(height, width, least, spread):
    assert 1 <= np.prod(ImageReader(32, least, least + spread).grid_of(height, width)) <= least + spread


def turned(kind, orientation, undo, **options):
    (exif := Image.Exif())[0x112] = orientation
    return saved(COLOURS.transpose(undo), kind, exif=exif, **options)


def with_hole(image, clear):
    (image := image.copy()).paste(clear, (0, 0, 40, 40))
    return image


WHITE_HOLE, DEEP = with_hole(COLOURS, (255,) * 3), Image.fromarray(np.asarray(GREYS).astype(np.uint16) * 257)
TWINS = {
    "greyscale": (saved(GREYS), GREYS),
    "one bit": (saved(GREYS.convert("1")), GREYS.convert("1")),
    "palette": (saved(COLOURS.quantize(64)), COLOURS),
    "16-bit": (saved(DEEP), GREYS),
    "16-bit, clear": (saved(with_hole(DEEP, 0), transparency=0), with_hole(GREYS, 255)),
    "alpha": (saved(with_hole(COLOURS.convert("RGBA"), (9, 9, 9, 0))), WHITE_HOLE),
    "grey alpha": (saved(with_hole(GREYS.convert("LA"), (9, 0))), with_hole(GREYS, 255)),
    "a clear colour": (saved(with_hole(COLOURS, (1, 2, 3)), transparency=(1, 2, 3)), WHITE_HOLE),
    "clear GIF": (saved(with_hole(COLOURS.quantize(64), 63), "GIF", transparency=63), WHITE_HOLE),
    "rotated": (turned("PNG", 6, Image.Transpose.ROTATE_90), COLOURS),
    "mirrored WebP": (turned("WEBP", 2, Image.Transpose.FLIP_LEFT_RIGHT, lossless=True), COLOURS),
    **{
        f"animated {kind}": (
            saved(COLOURS, kind, save_all=True, append_images=[GREYS.convert("RGB")], lossless=True),
            COLOURS,
        )
        for kind in ("GIF", "PNG", "WEBP")
    },
}
LOSSY = {
    "CMYK": saved(COLOURS.convert("CMYK"), "JPEG", quality=100),
    "progressive": saved(COLOURS, "JPEG", quality=100, subsampling=0, progressive=True),
    "rotated": turned("JPEG", 8, Image.Transpose.ROTATE_270, quality=100, subsampling=0),
    "a camera's two views": saved(COLOURS, "MPO", save_all=True, append_images=[GREYS], quality=100, subsampling=0),
}


@pytest.mark.parametrize("name", TWINS)
def test_a_file_reads_as_its_plain_twin(name):
    found, plain = read_image(TWINS[name][0]), read_image(saved(TWINS[name][1].convert("RGB")))
    assert np.array_equal(found.pixels(), plain.pixels()) and found.digest == plain.digest


@pytest.mark.parametrize("name", LOSSY)
def test_a_jpeg_reads_as_its_twin_but_for_rounding(name):
    assert np.abs(read_image(LOSSY[name]).pixels().astype(int) - np.asarray(COLOURS)).max() <= 3


def test_the_digest_tells_one_pixel_and_the_shape_apart():
    flat = [Image.new("RGB", size) for size in ((128, 64), (64, 128), (128, 64))]
    flat[2].putpixel((5, 5), (1, 0, 0))
    assert len({read_image(saved(image)).digest for image in flat}) == 3


def claiming(kind, side):
    """A tiny file whose header has that size."""
    file = bytearray(saved(Image.new("RGB", (8, 8)), kind, lossless=False))
    if kind == "PNG":
        file[16:24] = struct.pack(">II", side, side)
        file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    elif kind == "JPEG":
        struct.pack_into(">HH", file, file.index(b"\xff\xc0") + 5, side, side)
    elif kind == "GIF":
        struct.pack_into("<HH", file, 6, side, side)
    else:
        struct.pack_into("<HH", file, 26, *[min(side, 16383)] * 2)
    return bytes(file)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        *((claiming(kind, 50_000), "the image has more than the limit") for kind in ("PNG", "JPEG", "GIF", "WEBP")),
        (bytes(MAX_IMAGE_BYTES + 1), "the image is larger than the limit of 32.0 MB"),
        *((file, "it is not a PNG") for file in (b"", b"<svg/>", saved(COLOURS, "TIFF"), saved(COLOURS, "BMP"))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits_are_checked_before_an_image_is_decoded(file, message, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(RequestError, match=f"^it: {message}"):
        read_image(file)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps an address space")
def test_a_huge_claim_is_refused_under_a_memory_cap():
    script = (
        "import resource, sys, psutil, PIL.Image; from ggtool.formats.images import ImageReader\n"
        "resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + (64 << 20)] * 2)\n"
        "ImageReader(32, 8, 4096).read('it', sys.stdin.buffer.read())"
    )
    result = subprocess.run([sys.executable, "-c", script], input=claiming("PNG", 50_000), capture_output=True)
    assert b"RequestError: it: the image has more than the limit of 64,000,000 pixels" in result.stderr


@given(st.sampled_from(["PNG", "JPEG", "GIF", "WEBP"]), st.floats(0, 1), st.integers(0, 256))
def test_a_damaged_file_is_refused_by_name_or_decodes_again(kind, place, byte):
    file = bytearray(saved(COLOURS, kind))
    at = int(place**3 * (len(file) - 1))
    file[at:] = b"" if byte == 256 else bytes([byte]) + file[at + 1 :]
    try:
        picture = read_image(bytes(file), max_rows=16)
    except RequestError as error:
        assert error.field == "it"
    else:
        assert picture.pixels().shape == (32 * picture.grid[0], 32 * picture.grid[1], 3)


@pytest.mark.parametrize("orientation", range(10))
def test_each_orientation_turns_as_in_pillow(orientation):
    (exif := Image.Exif())[0x112] = orientation
    file = saved(COLOURS, exif=exif)
    assert np.array_equal(read_image(file).pixels(), ImageOps.exif_transpose(Image.open(io.BytesIO(file))))


def test_a_png_may_have_megabytes_of_metadata():
    (info := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", "<rdf:li>a</rdf:li>" * 70_000, zip=True)
    assert np.array_equal(read_image(saved(COLOURS, pnginfo=info, icc_profile=bytes(1_200_000))).pixels(), COLOURS)


@pytest.mark.parametrize("tag", [0x10F, 0x11A, 0x128, 0x8769], ids=["make", "resolution", "unit", "pointer"])
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_an_exif_tag_of_any_type_leaves_the_image_and_its_orientation(kind, tag):
    def with_entries(*entries):
        table = b"".join(struct.pack("<HHI4s", *entry) for entry in sorted([(0x112, 3, 1, b"\6"), *entries]))
        exif = b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(table) // 12) + table + bytes(4)
        return read_image(saved(COLOURS, kind, exif=exif))

    expected = with_entries()
    assert expected.grid == (4, 3)
    for field_type in range(1, 14):
        assert with_entries((tag, field_type, 1, b"\x08")).digest == expected.digest
