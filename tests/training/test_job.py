"""`train-head` from end to end. Runs are counted in steps and tokens, so each repeats exactly."""

import json
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
from support.chats import user
from support.engines import SHORT, engine_for, generate, ids, write_cousin
from support.files import HEAD, TRUNK, float_tensor, rewrite, sha256
from support.flagship import write_flagship_header
from typer.testing import CliRunner

pytest.importorskip("torch", reason="the `train` extra is not installed")

from ggtool import system
from ggtool.cli.app import app
from ggtool.engine.settings import EngineSettings
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import read_gguf
from ggtool.recipe.schema import Settings
from ggtool.rewrite.graft.job import extract, graft, strip
from ggtool.rewrite.provenance import TrainedFor, read_trained_for
from ggtool.store.entries import Entry, entries
from ggtool.training import judging
from ggtool.training.fitting import budget, fitter
from ggtool.training.fitting.budget import FreeMemory, plan_disk, plan_fitting
from ggtool.training.job import Order, _Job, train_head
from ggtool.training.prompt_files import read_conversations
from ggtool.training.turns import prompts_of
from ggtool.training.workspace import open_workspace
from ggtool.weights.architecture import check_model
from ggtool.weights.codecs import read_floats

pytestmark = pytest.mark.slow

GIB = 1 << 30


@pytest.fixture(autouse=True)
def small_job(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("GGTOOL_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(judging, "REPLY_TOKENS", 24)
    monkeypatch.setattr(fitter, "_N_CHECKS", 1)
    monkeypatch.setattr(budget, "_STEP_ANCHORS", (384,))
    system.use_cores(1)
    yield
    system.use_cores(None)


def train(trunk, output, n_steps, head=None, data_bytes=2_000_000, **order):
    settings = Settings(model=str(trunk), head=head and str(head), backend="cpu", threads=1)
    return train_head(settings, Order(output, max_steps=n_steps, data_bytes=data_bytes, **order), time.monotonic())


def accepted_of_96(path):
    tokens, done = generate(engine_for(path, max_draft=3), SHORT, max_tokens=96)
    assert ids(tokens) == ids(generate(engine_for(path, spec_type="none"), SHORT, max_tokens=96)[0])
    return done.timings.n_accepted


def test_training_restores_a_damaged_head(grafted, tmp_path, caplog):
    rng, noisy = np.random.default_rng(0), {}
    for name, tensor in read_gguf(HEAD).tensors.items():
        if name.endswith(("ffn_down.weight", "eh_proj.weight")):
            values = read_floats(tensor)
            noisy[name] = float_tensor(name, values + 1.5 * values.std() * rng.standard_normal(values.shape))
    graft(TRUNK, rewrite(HEAD, tmp_path / "noisy.gguf", tensors=noisy), damaged := tmp_path / "damaged.gguf")

    report = train(damaged, head := tmp_path / "head.gguf", 50, data_bytes=4_000_000)
    graft(TRUNK, head, restored := tmp_path / "restored.gguf")
    whole = accepted_of_96(grafted)
    assert accepted_of_96(damaged) < 0.25 * whole and accepted_of_96(restored) > 0.6 * whole
    assert report.verdict.after.tokens_per_round > report.verdict.before.tokens_per_round + 0.3
    assert report.curve[-1].agreement > report.curve[0].agreement + 0.2
    assert report.tokens * 552 <= 4_000_000 and not entries("training")

    extract(restored, extracted := tmp_path / "extracted.gguf")
    assert read_trained_for(read_gguf(extracted).metadata) == TrainedFor("damaged.gguf", sha256(TRUNK))
    assert "trained for" not in caplog.text
    graft(write_cousin(tmp_path / "cousin.gguf"), extracted, tmp_path / "other.gguf")
    assert "extracted.gguf was trained for damaged.gguf" in caplog.text


def test_a_dense_trunk_gets_a_head_that_grafts_drafts_and_strips(dense_trunk, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("".join(f"Count to {n}.\n" for n in range(30)))
    report = train(dense_trunk, head := tmp_path / "head.gguf", 16, data_bytes=600 << 10, prompt_files=(prompts,))
    assert report.verdict.prompts == 3 and report.verdict.same_text and report.verdict.after.tokens_per_round > 1.1
    graft(dense_trunk, head, grafted := tmp_path / "grafted.gguf")
    engine = engine_for(grafted)
    assert sum(generate(engine, engine.tokenizer.encode(f"Count to {n}."))[1].timings.n_accepted for n in range(9)) > 9
    assert strip(grafted, tmp_path / "stripped.gguf").sha256 == sha256(dense_trunk)


def test_a_head_that_is_no_better_is_not_written_and_damaged_work_is_done_again(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(fitter, "learning_rate", lambda *_, **__: 0)
    (output := tmp_path / "head.gguf").write_text("an older head")
    flags = ["--head", HEAD, "-o", output, "--steps", 1, "--data-limit", "1.2MB", "--backend", "cpu", "-t", 1, "--json"]
    result = CliRunner().invoke(app, list(map(str, ["train-head", TRUNK, *flags])))
    report = json.loads(result.stdout)
    assert result.exit_code == 1 and "no better than the one it started from" in str(result.exception)
    assert report["verdict"]["before"]["accepted"] == report["verdict"]["after"]["accepted"] > 0
    assert report["output"] is None and output.read_text() == "an older head" and len(entries("training")) == 1

    (entries("training")[0].folder / "checkpoint.pt").write_bytes(b"")
    again = json.loads(CliRunner().invoke(app, list(map(str, ["train-head", TRUNK, *flags]))).stdout)
    assert "checkpoint.pt is damaged" in caplog.text and (again["tokens"], again["steps"]) == (report["tokens"], 1)


_STOPS_AFTER_A_CHECKPOINT = """
import sys, time
from ggtool.cli.app import main
from ggtool.training.fitting import budget, fitter

fitter._N_CHECKS, budget._STEP_ANCHORS, step = 1, (384,), fitter.Fitter.step

def stalling_step(self, *arguments):
    step(self, *arguments)
    if self.n_steps == 3:
        self._save()
    if self.n_steps == 4:
        print("stalled", flush=True)
        time.sleep(300)

fitter.Fitter.step = stalling_step
main()
"""


@pytest.mark.parametrize("dense_trunk", ["llama"], indirect=True)
def test_a_killed_run_resumes_to_the_same_head(dense_trunk, tmp_path, caplog):
    whole = train(dense_trunk, tmp_path / "whole.gguf", 6, data_bytes=600 << 10)
    flags = ["-o", tmp_path / "head.gguf", "--steps", 6, "--data-limit", "600KiB", "--backend", "cpu", "-t", 1]
    command = [sys.executable, "-c", _STOPS_AFTER_A_CHECKPOINT, "train-head", dense_trunk, *flags]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "stalled\n"
            with pytest.raises(GgtoolError, match="another ggtool is already training"):
                train(dense_trunk, tmp_path / "head.gguf", 6, data_bytes=600 << 10)
        finally:
            process.kill()
    assert [path.name for path in tmp_path.iterdir()] == ["whole.gguf"]

    caplog.set_level("INFO", "ggtool")
    resumed = train(dense_trunk, tmp_path / "head.gguf", 6, data_bytes=600 << 10)
    assert "resuming" in caplog.text and "collecting" not in caplog.text and resumed.steps == whole.steps
    assert sha256(tmp_path / "head.gguf") == sha256(tmp_path / "whole.gguf")


def test_bad_orders_are_refused_before_any_work(tmp_path):
    for output, options, message in [
        (TRUNK, {}, "would overwrite an input"),
        (tmp_path / "no" / "head.gguf", {}, "does not exist"),
        (tmp_path / "head.gguf", {"head": TRUNK}, "it has no MTP head"),
        (tmp_path / "head.gguf", {"data_bytes": 1000}, "--data-limit must be 1.2 MB or more"),
        (tmp_path / "head.gguf", {"data_bytes": 10**16}, r"needs 10000000.0 GB for replies and .* which has"),
    ]:
        with pytest.raises(GgtoolError, match=message):
            train(TRUNK, output, 1, **options)
    assert not entries("training")


def test_the_27b_is_planned_within_12_gib_and_refused_at_8(tmp_path, monkeypatch):
    monkeypatch.undo()
    model = read_gguf(write_flagship_header(tmp_path / "27b.gguf"), header_only=True)
    roomy = plan_fitting(model, 1408, memory := FreeMemory(16 * GIB, 23 * GIB))
    tight = plan_fitting(model, 1408, replace(memory, vram_bytes=int(10.5 * GIB)))  # a desktop takes the rest
    assert tight.device_bytes <= 10.5 * GIB and tight.size.n_anchors < roomy.size.n_anchors
    with pytest.raises(GgtoolError, match=r"needs \S+ GiB of VRAM, and has 7.50 GiB \(weights 1.58 GiB.*--backend cpu"):
        plan_fitting(model, 1408, replace(memory, vram_bytes=int(7.5 * GIB)))
    with pytest.raises(GgtoolError, match=r"of host memory, and has 4\.00 GiB"):
        plan_fitting(model, 1408, replace(memory, host_bytes=4 * GIB))
    monkeypatch.setattr(budget, "free_bytes", lambda _: 20 * 10**9)
    assert 5 * 10**9 < plan_disk(check_model(model), tmp_path / "work", None) < 7 * 10**9


def test_the_fitting_is_planned_for_the_device_that_is_named(monkeypatch):
    free = {"cuda:0": (5 * GIB, 0), "cuda:1": (7 * GIB, 0)}
    for name, stand_in in (("is_available", lambda: True), ("device_count", free.__len__), ("mem_get_info", free.get)):
        monkeypatch.setattr(budget.torch.cuda, name, stand_in)

    def planned(device):
        memory = FreeMemory.found(EngineSettings(device=device, ram_free_bytes=16 * GIB))
        return plan_fitting(read_gguf(TRUNK), 512, memory).device, memory.vram_bytes

    assert [*map(planned, (None, "CUDA1", "OpenCL0"))] == [("cuda:0", 5 * GIB), ("cuda:1", 7 * GIB), ("cpu", None)]
    with pytest.raises(GgtoolError, match="--device CUDA2: the last card"):
        planned("CUDA2")


def test_work_that_the_release_began_on_an_agents_chats_is_resumed(tmp_path):
    """The key is the one that commits 7db6896 and bf78503 give this job. They read no tools."""
    call = {"role": "assistant", "content": "Let me see.", "tool_calls": [{"function": {"name": "ls"}}]}
    rest = [call, {"role": "tool", "content": "a.txt"}, {"role": "assistant", "content": "A file."}, user("More?")]
    chats = [[{"role": "system", "content": str(n)}, user(f"What is in {n // 2}?"), *rest] for n in range(8)]
    (path := tmp_path / "chats.json").write_text(
        json.dumps([{"tools": [{"name": "ls"}], "messages": c} for c in chats])
    )
    with open_workspace(Entry("training", "6bc3c9204a659516"), "a head", time.monotonic()) as begun:
        begun.turn_back(60)
    job = _Job(read_gguf(TRUNK), Settings(backend="cpu"), Order(tmp_path / "head.gguf"))
    entry = job._entry(TrainedFor("", sha256(TRUNK)), prompts_of(read_conversations([path])))
    assert entry.read_note("progress")["seconds"] >= 60
