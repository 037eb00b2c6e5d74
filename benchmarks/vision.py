"""Time the image encoder on the CPU, beside llama.cpp's, with random weights in the real encoder's shape.

    python benchmarks/vision.py [--rows 1024] [--runs 3] [--many 10]

`llama-mtmd-cli`, built for this processor, must be on the PATH. Each side runs in a process of its own, in turns. Ours
also gives its peak memory, and with `--many` the time of one and of that many images in a whole request.
"""

import argparse
import io
import json
import math
import multiprocessing
import re
import subprocess
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from support.flagship_encoder import SHAPE, write_encoder
from synthetic import parser_for, seconds, synthetic_file

from ggtool import system
from ggtool.backends.select import Target
from ggtool.engine.loading import load_engine
from ggtool.engine.request import Request
from ggtool.engine.settings import MAX_CPU_IMAGE_ROWS, EngineSettings, ImageSettings
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.images import ImageReader
from ggtool.models.image_encoder import ImageEncoder
from ggtool.text.image_marks import IMAGE_ROW

THEIR_TIME = re.compile(rb"(?:encoded|encoding done) in (\d+) ms")


def image_file(n_rows: int, seed: int = 0) -> bytes:
    side = SHAPE.cell_size * math.isqrt(n_rows)
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(side, side, 3), dtype=np.uint8)).save(
        file := io.BytesIO(), "PNG"
    )
    return file.getvalue()


def ours(path: Path, n_rows: int) -> tuple[float, int]:
    """Seconds, and the peak bytes of the whole process. It has room for the largest image that a server takes."""
    import resource  # Windows has none

    backend, max_rows = Target("cpu").backend(), max(n_rows, MAX_CPU_IMAGE_ROWS)
    encoder = ImageEncoder(read_gguf(path), SHAPE, backend, max_rows)
    backend.load()
    picture = ImageReader(SHAPE.cell_size, 1, max_rows).read("", image_file(n_rows))
    return seconds(lambda: list(encoder.encode(picture))), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def theirs(trunk: Path, path: Path, n_rows: int) -> float:
    (image := path.with_suffix(".png")).write_bytes(image_file(n_rows))
    command = [
        "llama-mtmd-cli",
        "-m",
        trunk,
        "--mmproj",
        path,
        "--image",
        image,
        "-p",
        "a",
        "-n",
        1,
        "-c",
        2 * n_rows + 256,
    ]
    command += ["-t", system.performance_cores(), "--image-min-tokens", 1, "--no-warmup", "-v"]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        found = next(filter(None, map(THEIR_TIME.search, process.stdout or ())), None)
        process.kill()
    if not found:
        raise SystemExit(f"this gave no time: {' '.join(map(str, command))}")
    return int(found[1]) / 1000


def request_seconds(trunk: Path, path: Path, counts: tuple[int, ...], n_rows: int = 64) -> dict[int, float]:
    """From the files to the first token, with no image seen before."""
    settings = EngineSettings(backend="cpu", spec_type="none", images=ImageSettings(read_gguf(path)))
    engine, reader = load_engine(read_gguf(trunk), settings), ImageReader(SHAPE.cell_size, 1, n_rows)

    def ask(files: dict[str, bytes]) -> None:
        prompt, pictures = [*[IMAGE_ROW] * n_rows, 1] * len(files), [reader.read(*item) for item in files.items()]
        list(engine.generate(Request(prompt, max_tokens=1, images=pictures)))

    requests = [{str(i): image_file(n_rows, 1000 * run + i) for i in range(n)} for run, n in enumerate((1, *counts))]
    return {len(files): seconds(partial(ask, files)) for files in requests}  # the first only warms up


def apart(work: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def measure(options: argparse.Namespace) -> dict[str, Any]:
    trunk, path = synthetic_file(options, "TQ2_0"), options.folder / "synth-mmproj.gguf"
    if not path.exists():
        apart(write_encoder, path)
    runs = [(*apart(ours, path, options.rows), theirs(trunk, path, options.rows)) for _ in range(options.runs)]
    result: dict[str, Any] = dict(
        zip(("seconds", "peak_bytes", "llama_cpp_seconds"), zip(*runs, strict=True), strict=False)
    )
    return result | (
        {"request_seconds": apart(request_seconds, trunk, path, (1, options.many))} if options.many else {}
    )


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.set_defaults(layers=4)
    parser.add_argument("--rows", type=int, default=1024, help="of the image: a square number")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--many", type=int, default=10, help="images of 64 rows")
    print(json.dumps(measure(parser.parse_args()), indent=2))
