"""The image encoder, and its rows in the trunk, against what transformers and llama.cpp gave."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from support.backends import BACKENDS, Model, count, on_every_kernel_set, open_backend, relative_error, same_bits
from support.files import ENCODER, TRUNK, rewrite
from support.images import FILES, GOLDEN, noise, read_image, saved

from ggtool.backends import ops
from ggtool.backends.base import Backend
from ggtool.backends.gpu.backend import GpuBackend
from ggtool.backends.gpu.program import GpuProgram
from ggtool.backends.gpu.streaming import StreamedMatrices
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.metadata import string, u32
from ggtool.formats.tensors import F16, Q8_0
from ggtool.models import image_encoder
from ggtool.models.batch import Span
from ggtool.models.image_encoder import ImageEncoder, normalized, patches_of
from ggtool.models.image_rows import FIRST_IMAGE_ID, PlacedImage, rope_places
from ggtool.models.image_weights import feed_forward
from ggtool.text import image_marks
from ggtool.text.tokenizer import Tokenizer
from ggtool.weights.architecture import check_model
from ggtool.weights.codecs import read_floats
from ggtool.weights.vision import check_encoder

FILE = read_gguf(ENCODER)
SHAPE = check_encoder(FILE)
PICTURES = {name: read_image(file) for name, file in FILES.items()}
TOKENS = [FIRST_IMAGE_ID if token < 0 else token for token in GOLDEN["tokens"].tolist()]
STARTS = np.flatnonzero(np.diff((GOLDEN["tokens"] < 0).astype(int)) > 0) + 1
PLACED = [
    PlacedImage(int(start), PICTURES[name].grid, GOLDEN[f"{name}_rows"])
    for start, name in zip(STARTS, FILES, strict=True)
]
SMALL = read_image(saved(noise(0, 224, 192)))


def rows_of(backend, *pictures):
    encoder, rows = ImageEncoder(FILE, SHAPE, backend, 128), []
    backend.load()

    def encode_all():
        for picture in pictures:
            rows.append((yield from encoder.encode(picture)))

    assert sum(1 for _ in encode_all()) > len(pictures)
    return np.vstack(rows)


@pytest.mark.parametrize("name", FILES)
def test_patches_come_in_the_encoders_order(name):
    found = normalized(patches_of(PICTURES[name], SHAPE)[0], SHAPE)
    np.testing.assert_allclose(found, GOLDEN[f"{name}_patches"], atol=1e-6)


@pytest.mark.parametrize("backend", BACKENDS)
def test_rows_are_those_of_transformers(backend):
    found = on_every_kernel_set(backend, lambda opened: rows_of(opened, *PICTURES.values()))
    for rows, name in zip(np.split(found, [70]), FILES, strict=True):
        assert relative_error(rows, GOLDEN[f"{name}_rows"]) < (2e-3 if backend == "reference" else 0.03)


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_chunks_groups_of_heads_and_earlier_images_change_no_bit(backend, monkeypatch):
    whole = rows_of(open_backend(backend), SMALL)
    for name, value in {"_CHUNK_PATCHES": 80, "_MAX_CACHE_BYTES": 0, "_MIN_GROUP_HEADS": 2}.items():
        monkeypatch.setattr(image_encoder, name, value)
    assert same_bits(rows_of(open_backend(backend), PICTURES["resized"], SMALL)[66:], whole)


@pytest.mark.parametrize("api", ["cuda", "opencl"])
def test_borrowed_scratch_and_streamed_weights_give_the_bits_of_resident_ones(api, monkeypatch):
    picture = read_image(saved(noise(0, 96, 96)))
    monkeypatch.setattr(image_encoder, "_CHUNK_PATCHES", 20)
    with monkeypatch.context() as resident:
        for name in ("streamed_matrix", "buffers_in", "slow_buffer"):
            resident.setattr(GpuBackend, name, getattr(Backend, name))
        expected = rows_of(open_backend(api), picture)

    backend = open_backend(api)
    encoder = ImageEncoder(FILE, SHAPE, backend, 128)
    rooms = [backend.buffer_in(room, (backend._scratch[room].n_bytes // 4,)) for room in ("large", "small")]
    other = backend.compile([ops.Gelu(count(backend, 1), backend.buffer((1, 16)))])
    backend.load()
    steps = encoder.encode(picture)
    with pytest.raises(StopIteration) as end:
        while True:
            next(steps)
            other()  # stands for another slot's pass, which may leave anything in the rooms
            for room in rooms:
                backend.write(room, np.full(room.shape, np.nan))
    assert same_bits(end.value.value, expected)


def test_weights_cross_the_bus_once_if_nothing_else_runs(monkeypatch):
    uploads = Counter()
    monkeypatch.setattr(image_encoder, "_CHUNK_PATCHES", 20)
    monkeypatch.setattr(StreamedMatrices, "upload", lambda matrices, _: uploads.update([matrices]))
    monkeypatch.setattr(GpuProgram, "play", lambda *_: None)
    rows_of(open_backend("opencl"), SMALL)
    assert list(uploads.values()) == [1] * (3 + 2 * SHAPE.n_layers)


def test_only_a_quantized_file_has_its_float_matrix_rounded():
    up, down = feed_forward(FILE, "v.blk.0.", may_round=True)
    assert (up.matrix.shape, down.matrix.shape, down.matrix.type) == ((192, 96), (96, 192), Q8_0)
    assert not read_floats(up.matrix, range(176, 192)).any() and not up.read_bias()[176:].any()
    floats = {name: replace(tensor, type=F16) for name, tensor in FILE.tensors.items()}
    assert feed_forward(replace(FILE, tensors=floats), "v.blk.0.", may_round=True)[1].matrix.type == F16


def test_the_prompt_has_the_recorded_tokens_and_positions():
    first, second, third = bytes(GOLDEN["prompt"]).decode().split("<|vision_start|><|image_pad|><|vision_end|>")
    text = first + image_marks.mark(0) + second + image_marks.mark(1) + third
    tokens = image_marks.encode(Tokenizer(read_gguf(TRUNK).metadata), text, list(PICTURES.values()))
    assert tokens == GOLDEN["tokens"].tolist()
    for size in (212, 1, 25):
        parts = [rope_places(PLACED, range(start, min(212, start + size))) for start in range(0, 212, size)]
        assert np.array_equal(np.vstack(parts), GOLDEN["positions"])


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_trunk_and_the_head_give_the_recorded_logits(backend, grafted):
    model = Model(grafted, backend, with_head=True, reads_images=True)
    found = {"logits": model.logits(TOKENS, images=PLACED)}
    model.head.remember(range(len(TOKENS)), [Span(0, 0, TOKENS)])
    found["mtp_logits"] = model.logits(TOKENS, part=model.head, images=PLACED)[-28:]
    later = model.logits(GOLDEN["greedy"][:-1], len(TOKENS), images=PLACED)
    found["greedy_logits"] = np.vstack([found["logits"][-1:], later])
    for name, logits in found.items():
        if backend == "reference":
            assert np.abs(logits - GOLDEN[name]).max() < 1e-3, name
        else:
            assert relative_error(logits, GOLDEN[name]) < 0.03, name


@pytest.mark.parametrize(
    ("values", "tensors", "message"),
    [
        ({"general.architecture": string("llama")}, {}, "not an image encoder"),
        ({"clip.projector_type": string("gemma3")}, {}, "its projector is gemma3"),
        ({"clip.vision.attention.head_count": u32(5)}, {}, "does not make 5 heads"),
        ({"clip.vision.block_count": u32(0)}, {}, "block_count is 0"),
        ({}, {"mm.2.bias": None}, r"mm\.2\.bias"),
    ],
)
def test_a_file_that_is_no_encoder_for_us_is_refused(tmp_path, values, tensors, message):
    file = read_gguf(rewrite(ENCODER, tmp_path / "other.gguf", values, tensors))
    with pytest.raises(GgtoolError, match=message):
        check_encoder(file, check_model(read_gguf(TRUNK)))
