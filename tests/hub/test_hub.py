"""Remote sources, against a hub on loopback."""

import json
import time
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from support.files import HEAD, TRUNK, float_tensor, head_as_safetensors, rewrite, sha256, split, write_safetensors

from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.metadata import Value, ValueType
from ggtool.formats.safetensors import INDEX_NAME
from ggtool.hub.sources import downloaded, local_path, locate
from ggtool.measure.summary import summarize
from ggtool.rewrite.graft.head_form import HeadForm
from ggtool.rewrite.graft.job import graft, strip
from ggtool.weights.architecture import head_names

REMOTE_TRUNK = f"hf:me/trunk/{TRUNK.name}"


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.fixture(scope="module")
def gguf_donor(tmp_path_factory):
    """Mostly other tensors, and a header that takes several reads. Returns it, and the bytes of head and header."""
    filler = {name: float_tensor("", np.ones((512, 256))) for name in ("token_embd.weight", "output.weight")}
    filler["blk.0.ffn_up.weight"] = float_tensor("", np.ones((8192, 256)))
    merges = {"tokenizer.ggml.merges": Value.array(ValueType.STRING, [f"a {n}" for n in range(9000)])}
    head = read_gguf(HEAD).tensors
    folder = tmp_path_factory.mktemp("donor")
    bare = rewrite(HEAD, folder / "bare.gguf", merges, dict.fromkeys(head) | filler)
    donor = read_gguf(rewrite(bare, folder / "a donor.gguf", tensors=head))
    return donor.path, donor.header_bytes + sum(donor.tensors[name].n_bytes for name in head_names(donor))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Three shards, with the head in the middle of two. Returns the folder, and the bytes of head and headers."""
    folder = tmp_path_factory.mktemp("checkpoint") / "donor"
    folder.mkdir()
    head, other = list(head_as_safetensors()[0].items()), np.ones((2048, 256))
    shards = [{"a": other}, {"b": other, **dict(head[:7]), "c": other}, {"d": other, **dict(head[7:])}]
    weight_map, n_bytes = {}, sum(2 * array.size for _, array in head)
    for index, arrays in enumerate(shards):
        path = write_safetensors(folder / f"model-{index}.safetensors", arrays, "BF16")
        weight_map |= dict.fromkeys(arrays, path.name)
        n_bytes += path.stat().st_size - sum(2 * array.size for array in arrays.values())
    return folder, n_bytes + (folder / INDEX_NAME).write_text(json.dumps({"weight_map": weight_map}))


def assert_grafts_alike(source, local, folder, **form):
    graft(TRUNK, locate(source), folder / "remote.gguf", HeadForm(**form))
    graft(TRUNK, local, folder / "local.gguf", HeadForm(**form))
    assert sha256(folder / "remote.gguf") == sha256(folder / "local.gguf")


@pytest.mark.parametrize("n_breaks", [0, 8])
def test_a_graft_fetches_only_the_header_and_head_of_a_gguf(hub, gguf_donor, n_breaks, tmp_path):
    donor, needed_bytes = gguf_donor
    hub.publish("me/donor", donor)
    offsets = [100, 20_000, *range(donor.stat().st_size - 1, 0, -300_000)]
    hub.breaks = [(donor.name, offset) for offset in sorted(offsets[:n_breaks])]
    assert_grafts_alike(f"hf:me/donor/{donor.name}", donor, tmp_path)
    assert not hub.breaks
    assert needed_bytes <= hub.bytes_sent < 1.1 * needed_bytes < donor.stat().st_size / 4


@pytest.mark.parametrize("source", ["hf:me/donor", "hf:me/donor/@main", f"hf:me/donor/{INDEX_NAME}"])
def test_a_graft_fetches_only_the_head_of_sharded_safetensors(hub, checkpoint, source, tmp_path):
    folder, needed_bytes = checkpoint
    hub.publish("me/donor", *folder.iterdir())
    hub.breaks = [("model-1.safetensors", 1_100_000)]
    assert_grafts_alike(source, folder / INDEX_NAME if source.endswith(".json") else folder, tmp_path, type_name="Q8_0")
    assert not hub.breaks and hub.bytes_sent < 1.1 * needed_bytes


def test_a_server_may_ignore_range_and_also_drop_connections(hub, gguf_donor, checkpoint, tmp_path):
    donor, _ = gguf_donor
    hub.ignores_range, hub.breaks = True, [(donor.name, donor.stat().st_size - 5000)] * 2 + [(TRUNK.name, 500_000)]
    hub.publish("me/gguf", donor)
    hub.publish("me/donor", *checkpoint[0].iterdir())
    hub.publish("me/trunk", TRUNK)
    assert_grafts_alike("hf:me/gguf", donor, tmp_path, embed_copy=True)
    assert_grafts_alike("hf:me/donor", checkpoint[0], tmp_path)
    assert sha256(local_path(REMOTE_TRUNK)) == sha256(TRUNK) and not hub.breaks


def test_a_head_that_does_not_fit_is_refused_before_anything_large_is_fetched(hub, tmp_path):
    hub.publish("me/trunk", TRUNK, rewrite(HEAD, tmp_path / "bad.gguf", tensors={"blk.4.attn_k.weight": None}))
    with pytest.raises(GgtoolError, match=r"^hf:me.trunk.bad\.gguf: the head does not fit"):
        graft(locate(REMOTE_TRUNK), locate("hf:me/trunk/bad.gguf"), tmp_path / "out.gguf")
    assert hub.bytes_sent < 50_000


def test_a_split_trunk_and_a_grafted_file_can_be_remote(hub, grafted, tmp_path):
    hub.publish("me/trunk", *split(TRUNK, tmp_path, 3), folder="PTQ1_0/")
    hub.publish("me/grafted", grafted)
    graft(locate("hf:me/trunk/PTQ1_0"), HEAD, tmp_path / "out.gguf")
    assert sha256(tmp_path / "out.gguf") == sha256(grafted)
    assert strip(locate("hf:me/grafted"), tmp_path / "trunk.gguf").sha256 == sha256(TRUNK)


def test_inspecting_fetches_only_headers_and_then_works_offline(hub, grafted, checkpoint, monkeypatch):
    hub.publish("me/grafted", grafted)
    hub.publish("me/donor", *checkpoint[0].iterdir())
    for is_offline in (False, True):
        if is_offline:
            go_offline(monkeypatch)
        for source, local in (("hf:me/grafted", grafted), ("hf:me/donor", checkpoint[0])):
            assert summarize(locate(source)) | {"files": []} == summarize(local) | {"files": []}
    assert hub.bytes_sent < 2 * read_gguf(grafted).header_bytes + 3 * 10_000


def test_a_download_that_gave_up_resumes_in_the_next_run(hub, monkeypatch):
    hub.publish("me/trunk", TRUNK)
    hub.breaks = [(TRUNK.name, 700_000)]
    hub.on_break = lambda: monkeypatch.setattr(hub, "token", "revoked")
    with pytest.raises(GgtoolError, match="gated"):
        local_path(REMOTE_TRUNK)
    assert downloaded(REMOTE_TRUNK) is None
    hub.token = None
    assert sha256(local_path(REMOTE_TRUNK)) == sha256(TRUNK)
    assert hub.bytes_sent < TRUNK.stat().st_size + 10_000


def test_a_transfer_that_makes_no_progress_gives_up(hub):
    hub.publish("me/trunk", TRUNK)
    hub.breaks = [(TRUNK.name, 1)] * 9
    with pytest.raises(GgtoolError, match="try again, and it will resume"):
        local_path(REMOTE_TRUNK)
    assert hub.breaks
    hub.ignores_range, hub.breaks = True, [(TRUNK.name, 1)] * 9
    with pytest.raises(GgtoolError, match="try again, and it will resume"):
        read_gguf(locate(REMOTE_TRUNK))
    assert hub.breaks


@pytest.mark.parametrize("source", [REMOTE_TRUNK, "hf:me/trunk"])
def test_a_busy_hub_is_asked_again_but_not_for_ever(hub, source):
    hub.publish("me/trunk", TRUNK)
    hub.refusals = [503] * 20
    with pytest.raises(GgtoolError, match="the hub answered 503"):
        locate(source)
    hub.refusals = [429, 502, 503]
    assert sha256(local_path(source)) == sha256(TRUNK)


@pytest.mark.parametrize("path", [TRUNK, TRUNK.with_name("README.md")], ids=["SHA-256", "Git hash"])
def test_corrupt_bytes_of_the_right_size_never_enter_the_cache(hub, path):
    hub.publish("me/trunk", path)
    hub.corrupt[path.name] = path.read_bytes()[:-1] + b"?"
    with pytest.raises(GgtoolError, match="corrupt"):
        local_path(f"hf:me/trunk/{path.name}")
    assert not [file for file in (hub.home / "hf").rglob("*") if file.is_file()]
    hub.corrupt.clear()
    assert sha256(local_path(f"hf:me/trunk/{path.name}")) == sha256(path)


def test_the_cache_is_shared_with_the_hubs_own_client(hub, monkeypatch):
    hub.publish("me/trunk", TRUNK, HEAD)
    theirs = Path(huggingface_hub.hf_hub_download("me/trunk", HEAD.name))
    ours = local_path(REMOTE_TRUNK)
    assert not huggingface_hub.scan_cache_dir(hub.home / "hf/hub").warnings
    with monkeypatch.context() as patch:
        go_offline(patch)
        assert Path(huggingface_hub.hf_hub_download("me/trunk", TRUNK.name)) == ours
        assert local_path(f"hf:me/trunk/{HEAD.name}") == theirs
    assert local_path(f"hf:me/trunk/{HEAD.name}") == theirs
    assert hub.bytes_sent == TRUNK.stat().st_size + HEAD.stat().st_size


def test_a_corrupt_copy_from_another_client_is_replaced(hub):
    hub.publish("me/trunk", TRUNK)
    hub.corrupt[TRUNK.name] = TRUNK.read_bytes()[:-1] + b"?"
    assert sha256(Path(huggingface_hub.hf_hub_download("me/trunk", TRUNK.name))) != sha256(TRUNK)
    hub.corrupt.clear()
    assert sha256(local_path(REMOTE_TRUNK)) == sha256(TRUNK)


def test_downloads_work_where_links_do_not(hub, monkeypatch):
    def refuse(*_):
        raise OSError("a required privilege is not held")

    hub.publish("me/trunk", TRUNK)
    monkeypatch.setattr(Path, "symlink_to", refuse)
    assert sha256(local_path(REMOTE_TRUNK)) == sha256(local_path("hf:me/trunk")) == sha256(TRUNK)
    assert hub.bytes_sent == TRUNK.stat().st_size and not downloaded(REMOTE_TRUNK).is_symlink()


def test_a_revision_is_a_branch_or_a_commit(hub, tmp_path):
    (tmp_path / TRUNK.name).write_bytes(HEAD.read_bytes())
    first = hub.publish("me/trunk", TRUNK)
    hub.publish("me/trunk", tmp_path / TRUNK.name, revision="refs/pr/1")
    assert sha256(local_path(REMOTE_TRUNK)) == sha256(TRUNK)
    assert sha256(local_path(REMOTE_TRUNK + "@refs/pr/1")) == sha256(HEAD)
    hub.publish("me/trunk", tmp_path / TRUNK.name)
    assert sha256(local_path(REMOTE_TRUNK)) == sha256(HEAD)
    assert sha256(local_path(f"{REMOTE_TRUNK}@{first}")) == sha256(TRUNK)


def test_the_token_opens_a_gated_repository_and_goes_only_to_the_hub(hub, monkeypatch):
    hub.publish("me/trunk", TRUNK)
    hub.token = "hf_test"
    for source in (REMOTE_TRUNK, "hf:me/trunk"):
        with pytest.raises(GgtoolError, match=f"gated; accept its terms at {hub.url}/me/trunk, then run `hf auth"):
            local_path(source)
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    assert sha256(local_path(REMOTE_TRUNK)) == sha256(TRUNK) and not hub.storage_saw_a_token


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("hf:me", r"hf:OWNER/REPO\[/FILE\]\[@REV\]"),
        ("hf:me/both/../x.gguf", "is written hf:OWNER"),
        ("hf:me/both@../x", "is written hf:OWNER"),
        ("hf:me/absent/x.gguf", "no such repository; check its name, and if it is private, run `hf auth login`"),
        ("hf:me/both@v9", "no such branch, tag or commit"),
        ("hf:me/both/bonsai-tiny.ggfu", "no such file; the nearest is bonsai-tiny.gguf"),
        ("hf:me/both", "2 models, so name one .*: bonsai-tiny-head.gguf, bonsai-tiny.gguf"),
        ("hf:me/text", "no GGUF or safetensors file"),
    ],
)
def test_a_bad_source_says_what_to_do(hub, source, message):
    hub.publish("me/both", TRUNK, HEAD)
    hub.publish("me/text", TRUNK.with_name("README.md"))
    with pytest.raises(GgtoolError, match=message):
        local_path(source)


def test_offline_mode_asks_nothing(hub, monkeypatch):
    hub.publish("me/trunk", TRUNK)
    go_offline(monkeypatch)
    with pytest.raises(GgtoolError, match="not in the cache, and HF_HUB_OFFLINE is set"):
        locate(REMOTE_TRUNK)
    assert hub.n_requests == 0


def test_a_type_picks_a_file_as_in_llama_cpp(hub, tmp_path):
    names = ("m-IQ4_0.gguf", "m-Q4_0.gguf", "m-Q4_K_M.gguf", "mmproj-Q8_0.gguf")
    hub.publish("me/m", *(rewrite(HEAD, tmp_path / name) for name in names))
    assert [locate(f"hf:me/m:{quant}").name for quant in ("q4_0", "latest")] == ["m-Q4_0.gguf", "m-Q4_K_M.gguf"]
    assert local_path("hf:me/m:Q4_0") == downloaded("hf:me/m:Q4_0")
    with pytest.raises(GgtoolError, match=r"no GGUF file has Q8_0 in its name; it holds m-IQ4_0\.gguf"):
        locate("hf:me/m:Q8_0")
