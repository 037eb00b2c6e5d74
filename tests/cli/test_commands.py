"""The commands as scripts use them: results on standard output, and honest exit codes."""

import os
import subprocess
import sys

import pytest
from support.files import HEAD, TRUNK, rewrite, sha256
from support.processes import ggtool, ggtool_json

from ggtool.formats.metadata import Value, ValueType, f32


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "ggtool", "serve", "--help"], capture_output=True, text=True
    )
    imported = {line.rsplit("|", 1)[-1].strip() for line in result.stderr.splitlines()}
    assert "--spec-draft-n-max" in result.stdout and "typer" in imported
    assert not imported & {"numpy", "numba", "starlette", "huggingface_hub", "gguf"}


def test_graft_inspect_quantize_and_strip(tmp_path):
    grafted, repacked, stripped = (tmp_path / name for name in ("a b.gguf", "é.gguf", "c.gguf"))
    assert ggtool_json("graft", TRUNK, "--head", HEAD, "-o", grafted)["trunk_sha256"] == sha256(TRUNK)
    summary = ggtool_json("inspect", grafted)
    assert (summary["architecture"], summary["rotation"]["block_size"], summary["types"]["PTQ1_0"]["n_tensors"]) == (
        "qwen35",
        256,
        28,
    )
    assert all(word in ggtool("inspect", grafted).stdout for word in ("PTQ1_0", "Hadamard", "bonsai-tiny-head"))
    assert ggtool_json("quantize", grafted, "--type", "pq2_0", "-o", repacked)["bytes"] == repacked.stat().st_size
    assert sha256(TRUNK) in ggtool("graft", "--strip", grafted, "-o", stripped).stdout
    assert sha256(stripped) == sha256(TRUNK)


def test_run_prints_only_the_completion(grafted):
    options = ("run", "-m", grafted, "-n", 12, "--temp", 0)
    reply = ggtool_json(*options, "-p", "The river")
    assert len(reply["tokens"]) == 12 and reply["timings"]["draft_n"] > 0
    assert ggtool(*options, "-p", "-", "--spec-type", "none", input="The river").stdout == reply["content"] + "\n"


def test_sampling_comes_from_the_flag_then_the_recipe_then_the_file(tmp_path):
    keys = {"general.sampling.top_k": Value.of(ValueType.I32, 1), "general.sampling.temp": f32(5)}
    rewrite(TRUNK, tmp_path / "model.gguf", keys)
    (tmp_path / "r.toml").write_text('model = "model.gguf"\ntop_k = 0\nn_predict = 16\nseed = 1')

    def text(*options):
        return ggtool("run", "-p", "a", *options).stdout

    greedy = text("-m", TRUNK, "-n", 16, "--temp", 0)
    assert text("-m", tmp_path / "model.gguf", "-n", 16) == greedy
    assert text("--recipe", tmp_path / "r.toml") != greedy
    assert text("--recipe", tmp_path / "r.toml", "--top-k", 1) == greedy


def test_bench_reports_every_cost(grafted):
    report = ggtool_json("bench", "-m", grafted, "-r", 1, "-d", 10, "-t", 1)
    assert list(report["verify_ms"]) == ["1", "2", "3", "4", "8"]
    assert min(report["prefill_tokens_per_second"], report["decode_tokens_per_second"], report["draft_ms"]) > 0
    assert "verify 4 rows" in ggtool("bench", "-m", TRUNK, "-r", 1).stdout


def test_a_shown_recipe_is_a_recipe(tmp_path):
    assert {"cpu", "demo"} <= {line.split()[0] for line in ggtool("recipes").stdout.splitlines()}
    (tmp_path / "copy.toml").write_text(ggtool("recipes", "cpu").stdout)
    assert ggtool_json("recipes", tmp_path / "copy.toml")["settings"] == ggtool_json("recipes", "cpu")["settings"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "absent.gguf"], "absent.gguf: no such file"),
        (["inspect", "~nobody's\x1b[2J.gguf"], "~nobody's\\x1b[2J.gguf: no such file"),
        (["serve", "--port", 0], "pass -m FILE"),
        (["serve", "--spec-type", "draft-mtp", "--port", 0, "-m", TRUNK], "no MTP head to draft with"),
        (["run", "-m", HEAD, "-p", "a"], "only a draft head"),
        (["quantize", "hf:nobody", "--type", "F16", "-o", "x.gguf"], "hf:OWNER/REPO"),
        (["quantize", "hf:nobody/nothing", "--type", "F16", "-o", "x.gguf"], "download failed"),
    ],
)
def test_a_refusal_is_one_line_and_exit_code_1(arguments, message, tmp_path):
    result = ggtool(*arguments, expect=1, cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert result.stdout == "" and result.stderr.startswith("error: ") and result.stderr.count("\n") == 1
    assert message in result.stderr


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        (["run", "-p", "a", "-t", 0], "--threads"),
        (["serve", "-ctk", "q3"], "--cache-type-k"),
        (["quantize", "a", "--type", "Q3", "-o", "b"], "--type"),
        (["graft", "a", "-o", "b"], "--head"),
        (["graft", "a", "--strip", "--embed-copy", "-o", "b"], "--embed-copy does not go with --strip"),
    ],
)
def test_a_bad_flag_is_exit_code_2(arguments, flag):
    assert flag in ggtool(*arguments, expect=2).stderr
