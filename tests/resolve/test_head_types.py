"""The same head in two types, as the recipes for smaller and larger cards have it."""

import shutil

import huggingface_hub
import pytest
from support.files import DATA, HEAD, TRUNK, sha256

from ggtool import system
from ggtool.formats.tensors import F32, Q4_0, Q8_0
from ggtool.progress import log_once
from ggtool.recipe.files import resolve_settings
from ggtool.resolve.files import find_files
from ggtool.resolve.preparation import prepare_files
from ggtool.rewrite.graft.job import strip
from ggtool.store.contents import clean_cache
from ggtool.weights.architecture import head_names


def head_types(model):
    return {model.tensors[name].type for name in head_names(model)} - {F32}


@pytest.fixture
def settings_with(hub, grafted):
    hub.publish("me/trunk", TRUNK)
    hub.publish("me/donor", grafted)
    sources = {"model": f"hf:me/trunk/{TRUNK.name}", "head": f"hf:me/donor/{grafted.name}"}
    small = {"backend": "cpu", "ctx_size": 256, "repack_cache": "off"}
    return lambda **flags: resolve_settings("12gb-262k", sources | small | flags)


def test_a_new_user_gets_a_4_bit_head(settings_with):
    assert head_types(prepare_files(settings_with()).model) == {Q4_0}


def test_a_graft_with_a_q8_0_head_gives_the_smaller_one_with_no_network(settings_with, monkeypatch, tmp_path):
    first = prepare_files(settings_with(head_type="Q8_0")).model
    clean_cache(["hub"])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    planned, smaller = find_files(settings_with(), header_only=True).model, prepare_files(settings_with()).model
    assert head_types(planned) == head_types(smaller) == {Q4_0}
    assert [(t.name, t.n_bytes) for t in planned.tensors.values()] == [
        (t.name, t.n_bytes) for t in smaller.tensors.values()
    ]
    assert prepare_files(settings_with(head_type="Q8_0")).model.path == first.path and head_types(first) == {Q8_0}
    assert strip(smaller.path, tmp_path / "trunk.gguf").sha256 == sha256(TRUNK)


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [("16gb-262k", {}), ("12gb-262k", {"head_type": "Q8_0"}), (str(DATA / "recipes-0.1/12gb-262k.toml"), {})],
)
def test_the_27b_that_version_0_1_grafted_is_found(hub, grafted, recipe, flags):
    """Its name is spelt out, so that a change to the keys cannot pass."""
    path = system.cache_folder() / "models/8f5eb91a829e4c95/Ternary-Bonsai-2-27B-PTQ1_0-mtp.gguf"
    path.parent.mkdir(parents=True)
    shutil.copy(grafted, path)
    assert prepare_files(resolve_settings(recipe, flags | {"repack_cache": "off"})).model.path == path
    assert hub.n_requests == 0


def test_a_model_with_its_own_head_keeps_it_and_the_log_says_so_once(grafted, caplog):
    settings = resolve_settings(None, {"model": str(grafted), "head": str(HEAD), "backend": "cpu"})
    log_once.cache_clear()
    with caplog.at_level("INFO", "ggtool"):
        assert find_files(settings).model.path == find_files(settings).model.path == grafted
    assert caplog.text.count("has a head of its own") == 1
