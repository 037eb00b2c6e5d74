"""Which encoder the settings mean, and when it is fetched."""

from dataclasses import replace

import pytest
from support.files import ENCODER, TRUNK, sha256
from support.flagship import write_flagship_header
from support.flagship_encoder import write_encoder
from support.processes import ggtool, ggtool_json

from ggtool.cli.plan import describe_plan
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.tensors import Q4_0
from ggtool.hub import published
from ggtool.hub.client import Blob
from ggtool.recipe.files import resolve_settings
from ggtool.recipe.schema import Settings
from ggtool.resolve import recognition
from ggtool.resolve.auto_recipe import choose_recipe
from ggtool.resolve.files import encoder_source, find_files
from ggtool.resolve.loaded_model import load_model
from ggtool.resolve.preparation import prepare_files, step_totals
from ggtool.resolve.resolved import resolve

BONSAI_2, BONSAI_25 = (published.PUBLISHED[name] for name in ("bonsai-2", "bonsai-2.5"))
PINNED = f"hf:{BONSAI_25.repository}/Ternary-Bonsai-2.5-27B-mmproj-Q8_0.gguf@{BONSAI_25.commit}"
LOCAL = Settings(model=str(TRUNK), backend="cpu", spec_type="none")


@pytest.fixture(autouse=True)
def tiny_bonsai(monkeypatch):
    monkeypatch.setattr(recognition, "BONSAI_SHAPE", ("qwen35", 4, 256))


@pytest.mark.parametrize(
    ("recipe", "flags", "source"),
    [
        ("12gb-262k", {}, f"hf:{BONSAI_2.repository}/Ternary-Bonsai-2-27B-mmproj-Q8_0.gguf"),
        ("12gb-262k", {"model": "bonsai-2.5"}, PINNED),
        ("12gb-262k", {"model": str(TRUNK), "spec_type": "none"}, PINNED),
        ("cpu", {"mmproj": "hf:me/own/eyes.gguf"}, "hf:me/own/eyes.gguf"),
    ],
)
def test_vision_means_the_encoder_beside_the_model(hub, recipe, flags, source):
    assert encoder_source(resolve_settings(recipe, flags | {"vision": True}), read_gguf(TRUNK)) == source
    assert hub.n_requests == 0


def test_it_is_announced_and_held_to_its_hash_and_then_needs_no_network(hub, monkeypatch):
    hub.publish_header(PINNED, ENCODER.read_bytes(), ENCODER.stat().st_size, sha256(ENCODER))
    settings = replace(LOCAL, vision=True, fallback_card="bonsai-2.5")
    with pytest.raises(GgtoolError, match="the hub offers another file"):
        prepare_files(settings)
    monkeypatch.setattr(published, "_ENCODER", Blob(sha256(ENCODER), ENCODER.stat().st_size))
    assert step_totals(find_files(settings))[0] == ENCODER.stat().st_size
    prepare_files(settings)
    hub.n_requests = 0
    assert load_model(resolve(settings)).image_reader and hub.n_requests == 0


@pytest.mark.parametrize(
    ("least", "most", "limits"),
    [(None, None, (8, 1024)), (None, 4, (4, 4)), (5000, None, (5000, 5000)), (2, 9, (2, 9))],
)
def test_a_limit_moves_the_others_default(least, most, limits):
    settings = replace(LOCAL, mmproj=str(ENCODER), image_min_tokens=least, image_max_tokens=most)
    reader = resolve(settings).text.image_reader
    assert (reader.min_rows, reader.max_rows) == limits


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vision": True}, "no image encoder is known"),
        ({"mmproj": str(TRUNK)}, "not an image encoder"),
        ({"mmproj": str(ENCODER), "image_min_tokens": 9, "image_max_tokens": 8}, "9 is above"),
    ],
)
def test_what_cannot_read_images_is_refused(changes, message):
    with pytest.raises(GgtoolError, match=message):
        resolve(replace(LOCAL, **changes))


def test_plan_counts_the_encoder_that_a_recipe_names(tmp_path):
    (tmp_path / "eyes.gguf").write_bytes(ENCODER.read_bytes())
    (tmp_path / "r.toml").write_text('mmproj = "eyes.gguf"\nimage-max-tokens = 64\n')
    plan = ggtool_json("plan", TRUNK, "--recipe", tmp_path / "r.toml", "--backend", "cpu")
    assert plan["items"]["vision"] > 0 and plan["device_bytes"] == sum(plan["items"].values())
    assert plan["image_encoder"] == "host"


@pytest.mark.parametrize("reserve", [256 << 20, 1 << 30])
def test_a_12_gb_card_encodes_images_and_gives_up_few_positions_for_it(tmp_path, reserve):
    model = write_flagship_header(tmp_path / "27b.gguf", Q4_0)
    flags = {"model": str(model), "backend": "cuda", "vram_free": int(10.75 * 2**30), "vram_reserve": reserve}
    encoder = write_encoder(tmp_path / "eyes.gguf", has_weights=False)
    blind, seeing = (describe_plan(choose_recipe(flags | more, True)) for more in ({}, {"mmproj": str(encoder)}))
    assert (blind["image_encoder"], seeing["image_encoder"], seeing["n_ctx"]) == (None, "device", blind["n_ctx"])
    assert blind["kv_vram_cells"] - seeing["kv_vram_cells"] <= 8192


@pytest.mark.gpu
def test_images_may_be_larger_on_a_gpu():
    assert resolve(replace(LOCAL, mmproj=str(ENCODER), backend="opencl")).text.image_reader.max_rows == 4096


def test_only_a_command_that_takes_images_opens_the_recipes_encoder(tmp_path):
    (tmp_path / "r.toml").write_text('mmproj = "absent.gguf"\nbackend = "cpu"\nn_predict = 2\n')
    arguments = (TRUNK, "--recipe", tmp_path / "r.toml", "-p", "Hello")
    assert len(ggtool_json("run", *arguments)["tokens"]) == 2
    assert "absent.gguf" in ggtool("chat", *arguments, expect=1).stderr
