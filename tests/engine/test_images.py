"""Requests with images, in the engine: the same bits however they are reached, and what the caches compare."""

from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support.backends import every_fast_backend, target_of
from support.engines import DFLASH2, GREEDY, SAMPLED, SHORT, engine_for, generate, generate_together, ids, write_cousin
from support.files import DATA, ENCODER, TRUNK, float_tensor, rewrite
from support.images import FILES, GOLDEN, noise, read_image, saved

from ggtool.engine.build.plan import plan_memory
from ggtool.engine.request import Request
from ggtool.engine.settings import EngineSettings, ImageSettings
from ggtool.errors import RequestError
from ggtool.formats.gguf_read import read_gguf
from ggtool.models.image_encoder import ImageEncoder
from ggtool.text.image_marks import IMAGE_ROW

IMAGES = ImageSettings(read_gguf(ENCODER), max_rows=128)
PROMPT, PICTURES = GOLDEN["tokens"].tolist(), [read_image(file) for file in FILES.values()]
A, B = (read_image(saved(noise(seed))) for seed in range(2))
TWO_SMALL = [*SHORT[:9], *[IMAGE_ROW] * 9, 5, *[IMAGE_ROW] * 9, *SHORT[:9]]


def seeing(path, *arguments, **settings):
    return engine_for(path, *arguments, **{"images": IMAGES, "n_ctx": 512} | settings)


def test_the_reference_writes_the_recorded_reply():
    tokens, done = generate(seeing(TRUNK, backend="reference"), PROMPT, max_tokens=24, images=PICTURES)
    assert ids(tokens) == GOLDEN["greedy"].tolist() and done.timings.n_prompt == 212


@every_fast_backend
def test_chunks_drafts_neighbours_tiers_and_hits_change_no_bit(name, grafted):
    alone, _ = generate(seeing(grafted, backend=name, spec_type="none"), TWO_SMALL, max_tokens=12, images=[A, B])
    engine = seeing(grafted, backend=name, n_slots=2, prefill_rows=14, kv_vram_cells=32, max_draft=3)
    ours, other = (Request(TWO_SMALL, GREEDY, 12, n_probs=3, images=images) for images in ([A, B], [B, A]))
    (swapped, _), (tokens, done) = generate_together(engine, [other, ours])
    assert tokens == alone != swapped and done.timings.n_drafted > 0
    again, done = generate(engine, TWO_SMALL, max_tokens=12, images=[A, B])
    assert again == alone and done.timings.n_cached > 28 and engine.images.n_encoded == 2


@pytest.mark.parametrize(
    "settings",
    [
        {"spec_type": "draft-mtp"},
        {"spec_type": "draft-mtp", "ingest_tail": 60, "draft_window": 100},
        {"spec_type": "ngram-mod", "min_copy_match": 1},
        {"spec_type": "draft-dflash"},
        {"spec_type": "draft-simple"},
    ],
    ids=str,
)
def test_every_drafter_works_after_an_image(grafted, tmp_path, settings):
    draft = {"draft-dflash": DFLASH2, "draft-simple": write_cousin(tmp_path / "small.gguf")}.get(settings["spec_type"])
    plain, drafting = seeing(grafted, spec_type="none"), seeing(grafted, draft, **settings)
    n_accepted = 0
    for sampling in (replace(GREEDY, logit_bias={100: 6.0}), replace(SAMPLED, repeat_last_n=-1, dry_multiplier=0.5)):
        tokens, done = generate(drafting, PROMPT, sampling, 64, images=PICTURES)
        assert tokens == generate(plain, PROMPT, sampling, 64, images=PICTURES)[0]
        n_accepted += done.timings.n_accepted
    assert n_accepted > 0


def test_swapped_images_are_no_hit_but_are_not_encoded_again():
    engine, fresh = seeing(TRUNK), seeing(TRUNK)
    generate(engine, TWO_SMALL, images=[A, B])
    tokens, done = generate(engine, TWO_SMALL, images=[B, A])
    assert tokens == generate(fresh, TWO_SMALL, images=[B, A])[0]
    assert done.timings.n_cached <= 9 and engine.images.n_encoded == 2


def test_text_has_the_same_bits_with_an_encoder_loaded(grafted):
    assert generate(seeing(grafted), SHORT)[0] == generate(engine_for(grafted), SHORT)[0]


def test_a_cancelled_image_leaves_the_next_whole(monkeypatch):
    expected, engine = generate(seeing(TRUNK), TWO_SMALL, images=[A, B])[0], seeing(TRUNK)
    monkeypatch.setattr("ggtool.engine.run.images._TURN_SECONDS", 0)
    job = engine.submit(Request(PROMPT, images=PICTURES), lambda _: None)
    for _ in range(3):
        engine.step()
    assert engine.images._encoding and engine.images.n_encoded == 0  # the first image is half done
    job.cancel()
    assert generate(engine, TWO_SMALL, images=[A, B])[0] == expected and engine.images.n_encoded == 2


def test_a_saved_slot_holds_its_images_for_the_same_encoder_only(grafted, tmp_path):
    first, path = seeing(grafted), tmp_path / "slot"
    expected, _ = generate(first, PROMPT, max_tokens=8, images=PICTURES)
    first.save_slot(0, path)
    other = rewrite(ENCODER, tmp_path / "other.gguf", tensors={"mm.2.bias": float_tensor("", np.ones(256))})
    for encoder, is_hit in ((ENCODER, True), (other, False)):
        engine = seeing(grafted, images=replace(IMAGES, encoder=read_gguf(encoder)))
        engine.restore_slot(0, path)
        tokens, done = generate(engine, PROMPT, max_tokens=8, images=PICTURES)
        assert (tokens == expected, done.timings.n_cached > 184, engine.images.n_encoded == 0) == (is_hit,) * 3


@pytest.mark.parametrize("key_type", ["f16", "q8_0"])
def test_version_2_opens_under_any_settings(grafted, key_type):
    engine = seeing(grafted, key_type=key_type)
    assert engine.restore_slot(0, DATA / "slot-v2.zip")[0] == len(TWO_SMALL)
    prompt = [*TWO_SMALL, 7]
    tokens, done = generate(engine, prompt, max_tokens=8, images=[A, B])
    cold, _ = generate(seeing(grafted, key_type=key_type), prompt, max_tokens=8, images=[A, B])
    assert tokens == cold
    # An earlier encoder wrote its images' rows, with other bits. So at most the text before them is reused.
    assert done.timings.n_cached == (0 if key_type == "f16" else 9)


def test_version_2_holds_the_whole_state_after_its_images(grafted, monkeypatch):
    as_first_written = property(lambda encoder: f"{encoder.shape} {encoder.backend.arithmetic}")
    monkeypatch.setattr(ImageEncoder, "arithmetic", as_first_written)
    engine, prompt = seeing(grafted), [*TWO_SMALL, 7]
    engine.restore_slot(0, DATA / "slot-v2.zip")
    tokens, done = generate(engine, prompt, max_tokens=8, images=[A, B])
    cold, _ = generate(seeing(grafted), prompt, max_tokens=8, images=[A, B])
    assert ids(tokens) == ids(cold) and done.timings.n_cached == len(TWO_SMALL)


@pytest.mark.parametrize(
    ("prompt", "images", "message"),
    [(TWO_SMALL, [A], "18 rows of images, not for 9"), (TWO_SMALL[1::-1] + [IMAGE_ROW, 1] * 9, [A], "together")],
)
def test_rows_must_match_their_images(prompt, images, message):
    with pytest.raises(RequestError, match=message):
        generate(seeing(TRUNK), prompt, images=images)
    with pytest.raises(RequestError, match="no image encoder"):
        generate(engine_for(TRUNK), prompt, images=images)


@pytest.mark.gpu
def test_the_encoder_leaves_a_gpu_only_if_nothing_fits_with_it_or_it_is_told_to():
    images = ImageSettings(IMAGES.encoder)

    def plan(**changes):
        settings = EngineSettings(**{"images": images, "n_ctx": 4096, "spec_type": "none"} | changes)
        return plan_memory(read_gguf(TRUNK), settings, target_of("opencl"))

    roomy = plan()
    tight = plan(vram_bytes=roomy.device_bytes - 1)
    assert (tight.image_encoder, tight.layout.encoder.max_rows) == ("device", 4096) and tight.kv_vram_cells < 4096
    without = roomy.device_bytes - roomy.items["vision"]
    for apart in (plan(vram_bytes=without), plan(images=replace(images, offloads=False))):
        assert (apart.image_encoder, apart.layout.encoder.max_rows) == ("host", 1024)
        assert "vision" not in apart.items and (apart.device_bytes, apart.kv_vram_cells) == (without, 4096)
    engine = seeing(TRUNK, backend="opencl", images=replace(IMAGES, offloads=False))
    assert len(generate(engine, TWO_SMALL, max_tokens=2, images=[A, B])[0]) == 2
    assert (engine.backend.name, engine.images._encoder.backend.name) == ("opencl", "cpu")


def test_owners_share_no_encoded_rows():
    engine, counts = seeing(TRUNK), []
    for owner in "aba":
        generate(engine, TWO_SMALL, max_tokens=1, images=[A, B], owner=owner, cache_prompt=False)
        counts.append(engine.images.n_encoded)
    assert counts == [2, 4, 4]


def test_encoding_takes_no_more_of_the_clock_than_the_other_slots_rounds(monkeypatch):
    def encode(picture):
        for _ in range(3):
            clock.now += 8
            yield
        return (yield from real_encode(picture))

    engine, clock = seeing(TRUNK, n_slots=2), SimpleNamespace(now=0)
    real_encode, reply = engine.images._encoder.encode, []
    for module in ("images", "fairness"):
        monkeypatch.setattr(f"ggtool.engine.run.{module}.time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(engine.images._encoder, "encode", encode)
    engine.submit(Request(SHORT, replace(GREEDY, ignore_eos=True)), reply.append)
    while not reply:
        engine.step()
    engine.submit(Request([*[IMAGE_ROW] * 9, 5], images=[A]), lambda event: None)
    while not engine.images.n_encoded:
        engine.step()
        clock.now += 1
    assert len(reply) == pytest.approx(3 * 8, abs=2)


def test_decoding_is_cancelled_when_its_request_has_left():
    engine, decodings = seeing(TRUNK), []
    engine.images.decode = lambda picture: decodings.append(Future()) or decodings[-1]
    for picture in (A, B):
        job = engine.submit(Request([*[IMAGE_ROW] * 9, 5], images=[replace(picture, decoded=None)]), lambda event: None)
        engine.step()
        job.cancel()
    assert [decoding.cancelled() for decoding in decodings] == [True, False]
