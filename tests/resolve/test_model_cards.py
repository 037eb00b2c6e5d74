"""Short names, and the defaults that the makers advise. The tiny model stands in for a published file."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import pytest
from support.chats import user
from support.files import CHAT_TEMPLATE, HEAD, TRUNK, sha256
from support.flagship import write_flagship_header

from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import read_gguf
from ggtool.hub.client import Blob
from ggtool.hub.published import PUBLISHED, Published
from ggtool.hub.sources import local_path, locate
from ggtool.recipe.files import load_recipe, resolve_settings
from ggtool.resolve import recognition
from ggtool.resolve.loaded_model import load_model
from ggtool.resolve.resolved import resolve
from ggtool.rewrite.graft.job import graft
from ggtool.server.apis.anthropic.request import MessagesBody
from ggtool.server.apis.bodies import parse_body
from ggtool.server.apis.openai.chat import ChatCompletionBody

SMALL = {"backend": "cpu", "threads": 1, "ctx_size": 16384, "spec_type": "none", "repack_cache": "off"}
OFF = {"reasoning_effort": "none"}


@pytest.fixture
def pinned(hub, monkeypatch):
    commit = hub.publish("makers/tiny", TRUNK)
    model = Published("makers/tiny", commit, TRUNK.name, Blob(sha256(TRUNK), TRUNK.stat().st_size), (), "mmproj.gguf")
    monkeypatch.setitem(PUBLISHED, "bonsai-2", model)
    return model


def loaded(recipe=None, **flags):
    settings = resolve_settings(recipe, SMALL | {"chat_template_file": str(CHAT_TEMPLATE)} | flags)
    return load_model(resolve(settings), checks_language=False)  # the tiny model that plays Bonsai is noise


def turn_of(model, kind=ChatCompletionBody, **fields):
    return parse_body(json.dumps({"messages": [user("a")]} | fields).encode(), kind).prepare(model)[0]


def sampling_of(model, **fields):
    sampling = turn_of(model, **fields).request.sampling
    return sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, sampling.presence_penalty


def changed_copy(path):
    path.write_bytes(TRUNK.read_bytes()[:-1] + b"\x3e")
    assert sha256(path) != sha256(TRUNK)
    return path


def test_a_short_name_is_one_file_at_one_commit_unless_a_model_of_that_name_is_there(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "hf:prism-ml/Ternary-Bonsai-2.5-27B-GGUF/Ternary-Bonsai-2.5-27B-PTQ1_0-mtp.gguf"
    source += "@28a7093cc25bc151cc2b284c5570f12ce343fdcf"
    Path("bonsai-2.5").mkdir()  # as for its mmproj
    Path("r.toml").write_text('model = "bonsai-2.5"\nhead = "bonsai-2"', "utf-8")
    Path("bonsai-2").touch()
    assert resolve_settings(None, {"model": "Bonsai-2.5"}).model == source
    assert resolve_settings(None, {"model": "bonsai-2"}).model == "bonsai-2"
    assert load_recipe("r.toml").settings == {"model": source, "head": "bonsai-2"}


def test_a_short_name_stays_at_its_commit_and_is_held_to_its_hash(hub, pinned, tmp_path):
    other = changed_copy(tmp_path / TRUNK.name)
    hub.publish("makers/tiny", other)
    hub.etags[pinned.commit, TRUNK.name] = sha256(other)
    with pytest.raises(GgtoolError, match=f"the hub offers another file, {sha256(other)} of"):
        locate("bonsai-2")
    assert hub.bytes_sent == 0

    hub.etags[pinned.commit, TRUNK.name], hub.corrupt[TRUNK.name] = "a-mirrors-own-tag", other.read_bytes()
    with pytest.raises(GgtoolError, match="the download is corrupt"):
        local_path("bonsai-2")
    hub.corrupt.clear()
    assert sha256(local_path("bonsai-2")) == sha256(TRUNK)


def test_another_tools_download_of_a_short_name_serves_offline_if_its_hash_is_right(hub, pinned, monkeypatch):
    theirs = Path(huggingface_hub.hf_hub_download("makers/tiny", TRUNK.name, revision=pinned.commit))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    changed_copy(theirs)
    with pytest.raises(GgtoolError, match="HF_HUB_OFFLINE"):
        local_path("bonsai-2")
    theirs.write_bytes(TRUNK.read_bytes())
    assert local_path("bonsai-2") == theirs


def test_a_file_is_recognised_by_its_source_its_graft_or_its_hash_and_never_by_its_name(pinned, tmp_path, monkeypatch):
    def recognised(path):
        return recognition.recognise(str(path), read_gguf(path))

    copy = Path(shutil.copy(TRUNK, tmp_path / "mine.gguf"))
    graft(TRUNK, HEAD, tmp_path / "grafted.gguf")
    assert recognised(copy) == recognised(tmp_path / "grafted.gguf") == "bonsai-2"
    assert recognised(changed_copy(tmp_path / PUBLISHED["bonsai-2.5"].file)) is None
    assert recognition.recognise("hf:prism-ml/ternary-bonsai-2.5-27b-gguf:Q2_0", read_gguf(HEAD)) == "bonsai-2.5"
    with monkeypatch.context() as patch:
        patch.delattr(recognition, "read_chunks")  # neither a second start nor a file of another size is hashed
        assert (recognised(copy), recognised(HEAD)) == ("bonsai-2", None)
    copy.unlink()
    assert recognised(changed_copy(copy)) is None


def test_sampling_follows_the_model_and_whether_it_thinks(pinned, tmp_path, monkeypatch):
    for model in (loaded(model="bonsai-2"), loaded("cpu", model=str(TRUNK))):
        assert sampling_of(model) == (1.0, 20, 0.95, 0.05, 0)
        for off in (OFF, {"chat_template_kwargs": {"enable_thinking": False}}, {"thinking_budget_tokens": 0}):
            assert sampling_of(model, **off) == (0.7, 20, 0.8, 0.05, 1.5)
    assert sampling_of(model, kind=MessagesBody, max_tokens=9, thinking={"type": "disabled"})[0] == 0.7

    fine_tune = str(changed_copy(tmp_path / "fine-tune.gguf"))
    monkeypatch.setattr(recognition, "BONSAI_SHAPE", ("qwen35", 4, 256))
    assert sampling_of(loaded("cpu", model=fine_tune)) == (1.0, 20, 0.95, 0, 0)
    assert sampling_of(loaded(model=fine_tune), **OFF) == (0.8, 40, 0.95, 0.05, 0)


def test_the_makers_defaults_go_only_to_files_of_bonsais_shape_and_rotation(plain_trunk, tmp_path, monkeypatch):
    def advised(path):
        return recognition.advising_model(str(path), read_gguf(path, header_only=True), "bonsai-2.5")

    write_flagship_header(tmp_path / "fine-tune.gguf")
    assert (advised(tmp_path / "fine-tune.gguf"), advised(TRUNK)) == ("bonsai-2.5", None)
    monkeypatch.setattr(recognition, "BONSAI_SHAPE", ("qwen35", 4, 256))
    assert (advised(TRUNK), advised(plain_trunk)) == ("bonsai-2.5", None)
    assert sampling_of(loaded("cpu", model=str(plain_trunk)), **OFF) == (0.8, 40, 0.95, 0.05, 0)
    with pytest.raises(GgtoolError, match="no image encoder is known"):
        loaded("cpu", model=str(plain_trunk), vision=True)


def test_other_bytes_under_a_published_name_and_size_get_one_warning(pinned, tmp_path, caplog):
    loaded(model=str(changed_copy(tmp_path / "fine-tune.gguf")))
    loaded("cpu", model=str(damaged := changed_copy(tmp_path / "Ternary-Bonsai-2-27B-PTQ1_0.gguf")))
    (warning,) = (record.getMessage() for record in caplog.records if record.name == recognition.__name__)
    assert f"is {sha256(damaged)} and not {sha256(TRUNK)}" in warning and "fetch it again from makers/tiny" in warning


def test_a_requests_values_win_and_then_the_flags(pinned):
    model = loaded(model=str(TRUNK), reasoning="off", top_p=0.95, min_p=0.2)
    assert sampling_of(model) == (0.7, 20, 0.95, 0.2, 1.5)
    assert sampling_of(model, reasoning=True) == (1.0, 20, 0.95, 0.2, 0)
    assert sampling_of(model, temperature=1.0, presence_penalty=0, top_p=0.5, min_p=0) == (1.0, 20, 0.5, 0, 0)
    assert sampling_of(model, samplers=["top_k"])[:4] == (1, 20, 1, 0)


def test_a_low_effort_is_medium_with_a_short_budget(pinned):
    def thought(model, **fields):
        turn = turn_of(model, **fields)
        return "Be brief." in model.tokenizer.decode(turn.request.prompt), turn.thought.budget

    model = loaded(model=str(TRUNK), reasoning_budget=9000)
    assert turn_of(model, reasoning_effort="low").request.prompt == turn_of(model).request.prompt
    assert thought(model, reasoning_effort="minimal") == (False, 512)
    assert thought(model, chat_template_kwargs={"reasoning_effort": "low"}) == (False, 2048)
    assert thought(model, reasoning_effort="low", thinking_budget_tokens=5000) == (False, 5000)
    assert thought(model, reasoning_effort="low", thinking_budget_tokens=-1) == thought(model) == (False, 9000)

    def with_flags(**flags):
        return replace(model.bare(), settings=replace(model.settings, **flags))

    assert thought(with_flags(reasoning_budget=100), reasoning_effort="low") == (False, 100)
    assert thought(with_flags(reasoning_effort="low")) == (True, 9000)
    assert thought(with_flags(reasoning_effort_allow=["medium"]), reasoning_effort="low") == (False, 9000)
