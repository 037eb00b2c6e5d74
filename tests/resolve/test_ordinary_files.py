"""Files and names as other tools write them."""

import json

import numpy as np
import pytest
from support.files import DATA, ENCODER, HEAD, TRUNK, raw_tensor, rewrite, sha256
from support.processes import post, server
from typer.testing import CliRunner

from ggtool import system
from ggtool.cli.app import app
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.tensors import Q5_K, type_by_id
from ggtool.hub import sources
from ggtool.hub.client import Blob
from ggtool.hub.published import BONSAI_2_HEAD, PUBLISHED, Published
from ggtool.recipe.files import bundled_recipes
from ggtool.recipe.schema import Settings
from ggtool.resolve.auto_recipe import choose_recipe
from ggtool.resolve.files import find_files
from ggtool.resolve.preparation import describe_steps, prepare_files
from ggtool.store.contents import clean_cache, list_cache
from ggtool.weights import codecs

IQ4_XS, Q3_K = type_by_id(23), type_by_id(11)
DFLASH2 = DATA / "dflash2-tiny.gguf"


def random_matrix(like, kind, scale_offset, scale):
    n_blocks = like.n_rows * like.n_columns // kind.block_weights
    blocks = np.random.default_rng(0).integers(0, 256, (n_blocks, kind.block_bytes), np.uint8)
    blocks[:, scale_offset : scale_offset + 2] = np.float16([scale]).view(np.uint8)
    return raw_tensor(like.name, like.shape, kind, blocks.tobytes())


@pytest.fixture(scope="module")
def mixed(plain_trunk, tmp_path_factory):
    """The parent model's design, with the types that Unsloth's mixes have."""
    old = read_gguf(plain_trunk).tensors
    down = old["blk.0.ffn_down.weight"]
    matrices = [
        random_matrix(old["blk.0.ffn_up.weight"], IQ4_XS, 0, 4e-5),
        random_matrix(old["blk.1.ffn_gate.weight"], Q3_K, 108, 1e-3),
        raw_tensor(down.name, down.shape, Q5_K, codecs.encode(codecs.read_floats(down), Q5_K)),
    ]
    path = tmp_path_factory.mktemp("mixed") / "Tiny-UD-Q4_K_XL.gguf"
    return rewrite(plain_trunk, path, tensors={matrix.name: matrix for matrix in matrices})


def test_types_that_no_back_end_runs_are_converted_once_and_lose_little(mixed):
    settings = Settings(model=str(mixed), backend="cpu", repack_cache="off")
    assert "2 matrices from IQ4_XS and Q3_K, which no back end runs, to Q5_K and Q6_K: 71.7 kB more memory" in "".join(
        describe_steps(find_files(settings))
    )
    after = prepare_files(settings).model.tensors
    for name, tensor in read_gguf(mixed).tensors.items():
        if tensor.type in (IQ4_XS, Q3_K):
            old, new = codecs.read_floats(tensor), codecs.read_floats(after[name])
            assert np.linalg.norm(new - old) < 0.04 * np.linalg.norm(old)  # Q5_K rounds normal weights by 3.6%
        else:
            assert after[name].read_rows(None) == tensor.read_rows(None)
    assert not find_files(settings).steps


def test_such_a_file_serves_with_a_dflash2_drafter_by_llama_servers_command_line(hub, mixed, tmp_path):
    (drafter := tmp_path / "dflash-Tiny-BF16.gguf").write_bytes(DFLASH2.read_bytes())
    hub.publish("unsloth/Tiny-GGUF", mixed, ENCODER)
    hub.publish("other/Tiny-DFlash2-GGUF", drafter)
    line = "-hf unsloth/Tiny-GGUF:UD-Q4_K_XL -hfd other/Tiny-DFlash2-GGUF:BF16 --spec-type draft-dflash"
    line += " --spec-draft-n-max 7 -ngl 0 -ngld 99 -fa on --jinja -c 512 -t 1 --temp 0"
    with server(*line.split()) as http:
        reply = post(http, "/completion", prompt="Once upon", n_predict=12, ignore_eos=True, return_tokens=True)
    alone = ["run", str(mixed), "-p", "Once upon", "-n", "12", "--ignore-eos", "--temp", "0", "-ngl", "0", "--json"]
    assert reply["timings"]["draft_n"] > 0
    assert json.loads(CliRunner().invoke(app, [*alone, "--spec-type", "none"]).stdout)["tokens"] == reply["tokens"]


def test_a_repository_means_its_model_and_not_the_companions(hub, tmp_path):
    companions = [tmp_path / name for name in ("mtp-a.gguf", "dspark-a.gguf", "imatrix_a.gguf", "mmproj-Q8_0.gguf")]
    for path in (*companions, model := tmp_path / "a-imatrix-Q8_0.gguf"):
        path.write_bytes(b"GGUF")
    hub.publish("me/a", model, *companions)
    assert {sources.locate(f"hf:me/a{tag}").name for tag in ("", ":latest", ":Q8_0")} == {model.name}


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("hf.co/me/a:Q8_0", "hf:me/a:Q8_0"),
        ("https://huggingface.co/me/a/", "hf:me/a"),
        ("https://huggingface.co/me/a/tree/v2", "hf:me/a@v2"),
        ("https://huggingface.co/me/a/blob/main/Q8/b%20c.gguf", "hf:me/a/Q8/b c.gguf"),
        ("https://huggingface.co/me/a/resolve/v2/b.gguf?download=true", "hf:me/a/b.gguf@v2"),
    ],
)
def test_a_pasted_address_is_a_source(typed, meant):
    assert sources.spelt_out(typed) == meant


@pytest.mark.parametrize(
    ("typed", "advice"), [("bonsai", "are bonsai-2.5 and bonsai-2"), ("me/a-GGUF", "write hf:me/a-GGUF")]
)
def test_a_misspelt_source_gets_the_right_spelling(typed, advice):
    with pytest.raises(GgtoolError, match=advice):
        find_files(Settings(model=typed))


def test_chat_takes_a_repository_as_llama_cpp_names_it(hub, monkeypatch):
    hub.publish("me/a", TRUNK, ENCODER)
    monkeypatch.setattr("ggtool.cli.chat._user_lines", lambda: ["Hi"])
    result = CliRunner().invoke(app, ["chat", "-hf", "me/a", "-n", "2", "-ngl", "0", "-c", "256", "--json"])
    assert json.loads(result.stdout)["timings"]["predicted_n"] == 2


def test_cleaning_the_hub_leaves_a_model_that_is_served_from_it_unless_it_is_named(hub, grafted):
    hub.publish("me/whole", grafted)
    hub.publish("me/trunk", TRUNK)
    served = Settings(model="hf:me/whole", backend="cpu", repack_cache="off")
    path = prepare_files(served).model.path
    prepare_files(Settings(model="hf:me/trunk", head=str(HEAD), backend="cpu"))
    assert [entry.source for entry in clean_cache(["hub"])[0]] == ["hf:me/trunk"]
    assert not find_files(served).steps
    clean_cache(["hub", "me/whole"])
    assert not path.exists()


def test_the_cache_commands_cover_compiled_kernels_and_no_file_of_the_users(hub):
    (folder := system.cache_folder() / "kernels").mkdir(parents=True)
    for name in ("a" * 32 + ".cubin", f"variants-1-{'b' * 16}.json", "mine.cl"):
        (folder / name).write_bytes(b"12345")
    assert [(entry.kind, entry.bytes) for entry in list_cache()] == [("kernels", 10)]
    assert len(clean_cache(["kernels"])[0]) == 1
    assert [path.name for path in folder.iterdir()] == ["mine.cl"] and not list_cache()


def test_bonsai_2_5_without_a_head_gets_its_makers_own(hub, grafted, monkeypatch):
    blob, headless = (Blob(sha256(path), path.stat().st_size) for path in (grafted, TRUNK))
    commit = hub.publish("makers/new", grafted)
    monkeypatch.setitem(PUBLISHED, "bonsai-2.5", Published("makers/new", commit, grafted.name, blob, (headless,), ""))
    steps = find_files(choose_recipe({"model": str(TRUNK), "backend": "cpu"}, only_plans=True)).steps
    assert steps[0].action == f"download the head of {PUBLISHED['bonsai-2.5'].source}"
    assert {recipe.settings.get("head") for recipe in bundled_recipes()} == {None, BONSAI_2_HEAD}
