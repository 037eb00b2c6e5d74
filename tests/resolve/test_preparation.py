"""Recipes that fetch, graft and repack their model, and the cache that keeps the results."""

import hashlib
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from support import checkpoints
from support.files import DATA, HEAD, TRUNK, rewrite, sha256
from support.platforms import KILLED
from support.processes import ggtool, ggtool_json, server, start

from ggtool import system
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.tensors import Q8_0
from ggtool.recipe.files import bundled_recipes, resolve_settings
from ggtool.recipe.schema import Settings
from ggtool.resolve.files import find_files
from ggtool.resolve.preparation import describe_steps, prepare_files, run_steps, step_totals, with_repacking
from ggtool.rewrite.graft.head_form import HeadForm
from ggtool.rewrite.graft.job import graft
from ggtool.rewrite.quantize.job import quantize
from ggtool.store.contents import clean_cache, list_cache
from ggtool.store.entries import entries


@pytest.fixture
def recipe(hub, grafted, tmp_path):
    """As the 27B's: the head comes out of another whole model."""
    hub.publish("me/trunk", TRUNK)
    hub.publish("me/donor", grafted)
    keys = {"model": f"hf:me/trunk/{TRUNK.name}", "head": f"hf:me/donor/{grafted.name}", "head_type": "Q8_0"}
    (tmp_path / "r.toml").write_text(
        "".join(f'{key} = "{text}"\n' for key, text in (keys | {"backend": "cpu"}).items())
    )
    return str(tmp_path / "r.toml")


@pytest.fixture(scope="module")
def by_hand(grafted, tmp_path_factory):
    path = tmp_path_factory.mktemp("by-hand") / "model.gguf"
    graft(TRUNK, grafted, path, HeadForm(type_name="Q8_0"))
    return path


def specs(model):
    return [(tensor.name, tensor.shape, tensor.type) for tensor in model.tensors.values()]


def results(cache):
    """The hashes of the model and its kernel-order copy."""
    return [sha256(path) for pattern in ("models/*/*.gguf", "repacked/*/*.panels") for path in cache.glob(pattern)]


@pytest.mark.slow
def test_one_command_serves_drafted_text_from_nothing_and_then_needs_no_network(hub, recipe, by_hand):
    prompt = "<|im_start|>user\nWhy does the river turn north at mill 19?<|im_end|>\n<|im_start|>assistant\n"
    with server("--recipe", recipe, "--spec-type", "draft-mtp") as http:
        reply = http.post("/completion", json={"prompt": prompt, "n_predict": 24, "temperature": 0}).json()
    assert reply["timings"]["draft_n_accepted"] > 0
    assert [entry.kind for entry in list_cache()] == ["hub", "hub", "models", "repacked"]
    assert results(system.cache_folder())[0] == sha256(by_hand)

    hub.n_requests = 0
    clean_cache(["hub"])
    again = ggtool("run", "--recipe", recipe, "-p", prompt, "-n", 24, "--temp", 0)
    assert again.stdout == reply["content"] + "\n" and "prepare" not in again.stderr and hub.n_requests == 0


def test_it_says_beforehand_what_it_will_download_and_write(hub, recipe):
    settings = resolve_settings(recipe, {})
    planned, preparation = (
        find_files(settings, header_only=True).model,
        with_repacking(find_files(settings), settings.backend),
    )
    header_bytes = hub.bytes_sent
    assert header_bytes < 60_000 and not entries("models")
    assert [step.action.split()[0] for step in preparation.steps] == ["download", "download", "graft", "repack"]
    assert describe_steps(preparation)[-1].startswith("3.1 MB to download, and 7.")

    model, (download_bytes, disk_bytes) = run_steps(preparation).model, step_totals(preparation)
    assert specs(model) == specs(planned)
    assert hub.bytes_sent - header_bytes == pytest.approx(download_bytes, rel=0.01)
    assert sum(entry.bytes for entry in list_cache()) == pytest.approx(disk_bytes, rel=0.01)
    assert with_repacking(find_files(settings), settings.backend).steps == []


def test_a_full_disk_is_found_before_the_download_and_only_costs_the_repacked_copy(hub, recipe, monkeypatch):
    settings = resolve_settings(recipe, {})
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=4_000_000))
    with pytest.raises(GgtoolError, match=r"no space: it needs 5.3 MB, and the disk has 4.0 MB; see `ggtool cache"):
        prepare_files(settings)
    assert hub.bytes_sent < 60_000
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=6_000_000))
    assert prepare_files(settings).model.path.exists() and not entries("repacked")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows has no fork")
@pytest.mark.slow
def test_after_a_kill_at_any_point_the_next_run_completes(recipe, by_hand, tmp_path):
    script = Path(checkpoints.__file__).with_name("kill_everywhere.py")
    subprocess.run([sys.executable, script, recipe, tmp_path / "homes"], check=True, timeout=300)
    found = [results(home / "cache") for home in (tmp_path / "homes").iterdir()]
    assert len(found) > 10 and len(found[0]) == 2 and found[0][0] == sha256(by_hand)
    assert found == [found[0]] * len(found)


@pytest.mark.slow
def test_a_download_resumes_after_a_kill_and_two_pulls_at_once_share_the_work(hub, recipe, by_hand):
    command = ["pull", "--recipe", recipe]
    hub.breaks = [(TRUNK.name, 700_000), (TRUNK.name, 700_001)]  # by the second, it has the first's bytes
    hub.on_break = lambda: hub.breaks or killed.kill()
    killed = start(*command, stderr=subprocess.PIPE)
    assert "3.1 MB to download" in killed.communicate()[1] and killed.returncode == KILLED

    pair = [start(*command, stdout=subprocess.PIPE) for _ in range(2)]
    (printed,) = {process.communicate()[0] for process in pair}
    assert [process.returncode for process in pair] == [0, 0]
    assert sha256(Path(printed.strip())) == sha256(by_hand) and len(results(system.cache_folder())) == 2
    assert hub.bytes_sent < 1.02 * (TRUNK.stat().st_size + HEAD.stat().st_size)


@pytest.mark.parametrize("name", [recipe.name for recipe in bundled_recipes() if "head" in recipe.settings])
def test_a_27b_recipe_takes_a_file_with_its_own_head_as_it_is(hub, name, grafted):
    settings = resolve_settings(name, {"model": str(grafted)})
    assert "ProCreations" in settings.head and "Bonsai-2-27B-PTQ1_0" in resolve_settings(name, {}).model
    assert prepare_files(settings).model.path == grafted
    assert prepare_files(replace(settings, model=str(TRUNK), spec_type="none")).model.path == TRUNK
    assert hub.n_requests == 0 and list_cache() == []


def test_a_local_model_runs_under_auto_when_the_recipes_head_is_not_to_be_had(hub, caplog):
    settings = resolve_settings("cpu", {"model": str(TRUNK)})
    assert prepare_files(settings).model.path == TRUNK
    assert "no head is grafted: hf:ProCreations" in caplog.text
    with pytest.raises(GgtoolError, match="no such repository"):
        find_files(settings, needs_head=True)
    with pytest.raises(GgtoolError, match="no such repository"):
        prepare_files(replace(settings, spec_type="draft-mtp"))


def test_a_remote_file_is_served_from_the_hubs_cache_and_stays_at_its_commit(hub, grafted):
    hub.publish("me/model", grafted)
    hub.publish("me/drafter", DATA / "bonsai-tiny-dflash2.gguf")
    settings = Settings(model="hf:me/model", model_draft="hf:me/drafter", head="hf:me/unused", backend="cpu")
    path = prepare_files(settings).model.path
    assert path.is_relative_to(hub.home / "hf") and sha256(path) == sha256(grafted)
    hub.publish("me/model", TRUNK)
    hub.n_requests = 0
    assert prepare_files(settings).model.path == path
    assert sha256(prepare_files(settings).drafter.path) == sha256(DATA / "bonsai-tiny-dflash2.gguf")
    assert prepare_files(replace(settings, spec_type="none", model_draft="hf:me/unused")).drafter is None
    assert hub.n_requests == 0
    assert Q8_0 in {
        tensor.type for tensor in prepare_files(replace(settings, draft_type="Q8_0")).drafter.tensors.values()
    }


def test_a_trunk_changes_type_before_the_graft_and_again_when_its_file_does(hub, tmp_path):
    trunk = Path(shutil.copy(TRUNK, tmp_path))
    settings = Settings(model=str(trunk), model_type="PQ2_0", head=str(HEAD), repack_cache="off")
    planned, first = find_files(settings, header_only=True).model, prepare_files(settings).model
    quantize(str(TRUNK), "PQ2_0", tmp_path / "pq2.gguf")
    graft(tmp_path / "pq2.gguf", HEAD, tmp_path / "expected.gguf")
    assert sha256(first.path) == sha256(tmp_path / "expected.gguf") and specs(planned) == specs(first)
    assert prepare_files(settings).model.path == first.path and not entries("repacked")
    rewrite(TRUNK, trunk, {"general.name": None})
    assert "general.name" not in prepare_files(settings).model.metadata
    assert prepare_files(replace(settings, model_type="PTQ1_0", head=None)).model.path == trunk


def test_a_remote_checkpoint_is_planned_from_its_headers(hub, tmp_path):
    config = checkpoints.CONFIGS["llama"]
    checkpoints.write_checkpoint(tmp_path, config, checkpoints.trunk_weights(config))
    hub.publish("me/llama", *tmp_path.iterdir())
    settings = Settings(model="hf:me/llama", convert_type="F16", repack_cache="off")
    planned = find_files(settings, header_only=True).model
    assert hub.bytes_sent < sum(path.stat().st_size for path in tmp_path.iterdir()) / 5
    model = prepare_files(settings).model
    assert (specs(planned), planned.file_bytes) == (specs(model), model.file_bytes)


def test_models_that_version_0_1_converted_are_found(hub, tmp_path):
    """Their names are spelt out, so that a change to the keys cannot pass."""
    (tmp_path / "my.model").mkdir()
    (config := tmp_path / "my.model/config.json").write_text("{}")
    files = [("config.json", 2, config.stat().st_mtime_ns)]
    for source, key, name in [
        ("hf:HuggingFaceTB/SmolLM2-135M-Instruct", "c3af9dc5213c235e", "SmolLM2-135M-Instruct"),
        (str(config.parent), hashlib.sha256(repr((config.parent, files)).encode()).hexdigest()[:16], "my.model"),
    ]:
        path = system.cache_folder() / "models" / key / f"{name}-Q8_0.gguf"
        path.parent.mkdir(parents=True)
        shutil.copy(TRUNK, path)
        assert prepare_files(Settings(model=source, backend="cpu")).model.path == path
        assert f"{name}-Q8_0" in [entry.source for entry in list_cache()]
    assert hub.n_requests == 0


def test_cleaning_frees_what_ggtool_stored_and_nothing_else(hub, recipe):
    hub.publish("me/other", HEAD)
    theirs = Path(huggingface_hub.hf_hub_download("me/other", HEAD.name))
    prepare_files(Settings(model="hf:me/other", repack_cache="off"))
    model = prepare_files(resolve_settings(recipe, {})).model
    (own := system.cache_folder() / "models/mine/keep.gguf").parent.mkdir()
    own.write_text("mine")

    listed = ggtool_json("cache", "list")
    assert str(model.path) in listed["entries"][-2]["files"]
    with pytest.raises(GgtoolError, match="nothing in the cache matches 'modles'"):
        clean_cache(["modles"])
    assert [entry.kind for entry in clean_cache([model.path.parent.name], dry_run=True)[0]] == ["models", "repacked"]
    with entries("models")[0].locked("busy"):
        assert "is writing it" in ggtool("cache", "clean", "models", "hub", expect=1).stderr
    assert read_gguf(model.path) and [entry.source for entry in list_cache()][:-1] == ["hf:me/other"]
    assert clean_cache()[0][-1].bytes == listed["entries"][-2]["bytes"]

    assert list_cache() == [] and own.exists() and sha256(theirs) == sha256(HEAD)
    assert [path.name for path in (hub.home / "hf/hub").glob("models--*")] == ["models--me--other"]
