"""`ggtool doctor MODEL`: a sound tiny model passes, and each planted fault fails its own check and no other."""

import json
from contextlib import closing
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from support.backends import device_of, fake_driver
from support.engines import GREEDY, engine_for
from support.files import DATA, HEAD, TRUNK, raw_tensor, rewrite, sha256
from typer.testing import CliRunner

from ggtool.backends import check, ops, select
from ggtool.backends.cpu.backend import CpuBackend
from ggtool.backends.gpu.arguments import Region
from ggtool.backends.gpu.backend import GpuBackend
from ggtool.cli.app import app
from ggtool.engine.request import Request
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.metadata import Value, ValueType
from ggtool.formats.tensors import PTQ1_0
from ggtool.hub.client import Blob
from ggtool.hub.published import PUBLISHED
from ggtool.measure.doctor import examination
from ggtool.measure.doctor.examination import Examination
from ggtool.measure.doctor.files import check_files
from ggtool.measure.doctor.report import without_folders
from ggtool.models.trunk import Trunk
from ggtool.recipe.schema import Settings
from ggtool.resolve.files import find_files
from ggtool.rewrite.graft.job import graft


@cache
def own_text():
    """What the tiny model writes, taking each time the likeliest token that leaves a text of the same tokens."""
    tokenizer = (engine := engine_for(TRUNK)).tokenizer
    tokens = tokenizer.encode("The river", add_bos=True)
    while len(tokens) < 32:
        chosen, _ = engine.generate(Request(tokens, GREEDY, max_tokens=1, n_probs=64))
        longer = ([*tokens, token] for token, _ in chosen.top)
        tokens = next(each for each in longer if tokenizer.encode(tokenizer.decode(each), True, False) == each)
    return tokenizer.decode(tokens)


def examine(model, backend="cpu", is_full=False, **keys):
    """With no time to spare, every check does its least."""
    settings = Settings(**{"model": str(model), "backend": backend, "threads": 1, "ctx_size": 512} | keys)
    verdicts = Examination(settings, is_full, {"text": own_text()}, step_seconds=0).verdicts()
    return {verdict.check: verdict for verdict in verdicts}


def ggtool(*arguments, expect=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == expect, result.output
    return result


def having(status, verdicts):
    return {name for name, verdict in verdicts.items() if verdict.status == status}


def failed(verdicts):
    assert all(verdict.advice for verdict in verdicts.values() if verdict.status == "failed")
    return having("failed", verdicts)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """The start-up check and the CPU's read rate take seconds, and are tested apart."""
    monkeypatch.setattr(check, "kernel_errors", lambda *_: {})
    monkeypatch.setattr("ggtool._native.Executor.measure_roofs", lambda _: (1e10, 1e11))


def test_the_command_passes_a_sound_model_and_its_report_holds_nothing_private(grafted, tmp_path):
    (text := tmp_path / "text").write_bytes(own_text().encode())
    (recipe := tmp_path / "r.toml").write_text('api_key = "hush-hush"\nctx_size = 512\nthreads = 1\nbackend = "cpu"')
    flags = ("--recipe", recipe, "--text", text, "--mmproj", DATA / "bonsai-tiny-mmproj.gguf", "--full", "--json")
    flags += ("--chat-template-file", DATA / "chat-template.jinja", "--report", tmp_path / "report.md")
    result, report = json.loads(ggtool("doctor", grafted, *flags).stdout), (tmp_path / "report.md").read_text("utf-8")
    checks = {each["check"]: each for each in result["checks"]}
    assert {name: each["status"] for name, each in checks.items()} == {
        **dict.fromkeys(("File", "Memory", "Language", "Exactness", "Drafts"), "passed"),
        **dict.fromkeys(("Answers", "Recall", "Deep speed", "Speed"), "noted"),
        "Back ends": "skipped",
    }
    assert "a picture" in checks["Answers"]["summary"] and min(checks["Exactness"]["figures"].values()) > 0
    assert {"Attention_ms", "DeltaNet_ms"} < checks["Deep speed"]["figures"].keys()
    assert all(f"| {name} | {value} |" in report for name, value in result["facts"].items())
    assert all(f"| {name} | {figure} | " in report for name, each in checks.items() for figure in each["figures"])
    assert not [secret for secret in ("hush", str(tmp_path), grafted.parent.name, "river") if secret in report]


def test_a_start_that_fails_is_reported_without_its_folder(tmp_path):
    (folder := tmp_path / "Ann Lee").mkdir()
    (folder / "cut.gguf").write_bytes(TRUNK.read_bytes()[:50000])
    result = ggtool("doctor", folder / "cut.gguf", "--report", tmp_path / "report.md", expect=1)
    report = (tmp_path / "report.md").read_text("utf-8")
    assert result.stdout.startswith("Start       failed") and "| Start | failed | cut.gguf: " in report
    assert "Lee" not in report and "| ggtool | " in report


def test_folders_are_cut_from_any_systems_paths():
    text = r"/home/ann/m/a.gguf and 'C:\\Users\\ann\\b.gguf', at 3 tok/s, hf:owner/repo/c.gguf"
    assert without_folders(text) == "a.gguf and 'b.gguf', at 3 tok/s, hf:owner/repo/c.gguf"


def test_shuffled_rows_are_noise_and_the_speeds_are_still_given(tmp_path):
    def shuffled(tensor):
        rows = (tensor.read_rows(range(row, row + 1)) for row in np.random.default_rng(0).permutation(tensor.n_rows))
        return raw_tensor("", tensor.shape, tensor.type, b"".join(rows))

    layer = {name: tensor for name, tensor in read_gguf(TRUNK).tensors.items() if name.startswith("blk.0.")}
    tensors = {name: shuffled(tensor) for name, tensor in layer.items() if tensor.type == PTQ1_0}
    verdicts = examine(rewrite(TRUNK, tmp_path / "shuffled.gguf", tensors=tensors))
    assert failed(verdicts) == {"Language"} and verdicts["Language"].summary.startswith("the model is noise")
    assert min(verdicts["Speed"].figures[f"{name}_tokens_per_second"] for name in ("prefill", "plain", "drafted")) > 0


def test_dropped_signs_are_noise(tmp_path):
    n_signs = len(read_gguf(TRUNK).metadata.get_list(key := "prism.hadamard.sign_values", int))
    unsigned = rewrite(TRUNK, tmp_path / "unsigned.gguf", {key: Value.array(ValueType.I32, [1] * n_signs)})
    assert failed(examine(unsigned)) == {"Language"}


def test_a_head_from_another_model_fails_the_drafts(tmp_path):
    graft(TRUNK, DATA / "qwen35-tiny-mtp.gguf", tmp_path / "foreign.gguf")
    assert failed(examine(tmp_path / "foreign.gguf")) == {"Drafts"}


def test_a_reply_that_changes_in_a_batch_fails_exactness(grafted, monkeypatch):
    start = Trunk.start

    def start_with_a_leak(trunk, spans):
        start(trunk, spans)
        if len(spans) > 1:
            trunk.chooser.logits.handle[:, 0] += 1

    monkeypatch.setattr(Trunk, "start", start_with_a_leak)
    verdicts = examine(grafted)
    assert failed(verdicts) == {"Exactness"} and verdicts["Exactness"].summary.startswith("batched replies differ")


def test_a_published_file_must_have_its_makers_hash_and_its_answers(tmp_path, monkeypatch):
    published = replace(PUBLISHED["bonsai-2"], blob=Blob(sha256(TRUNK), TRUNK.stat().st_size))
    monkeypatch.setitem(PUBLISHED, "bonsai-2", published)
    verdicts = examine(TRUNK, chat_template="chatml")
    assert failed(verdicts) == {"Answers"} and verdicts["File"].summary.endswith("has its makers' hash")
    graft(TRUNK, HEAD, tmp_path / "graft.gguf")
    cases = {
        published.file: (TRUNK, "failed"),
        "mine.gguf": (TRUNK, "noted"),
        "x.gguf": (tmp_path / "graft.gguf", "failed"),
    }
    for name, (source, status) in cases.items():
        data = bytearray(source.read_bytes())
        data[read_gguf(source).data_start + 999] ^= 1
        (tmp_path / name).write_bytes(data)
        assert check_files(find_files(Settings(model=str(tmp_path / name)))).status == status


class WrongWhenDeep(CpuBackend):
    """Stands in for a GPU, on which 8,192 positions would take minutes here. Past 4,096 its attention is negated."""

    name = "reference"

    def __init__(self, only_count):
        super().__init__(1, only_count=only_count)

    def compile(self, program):
        attention = next((op for op in program if isinstance(op, ops.Attention)), None)
        if attention is None:
            return super().compile(program)
        split = program.index(attention) + 1
        before, after = super().compile(program[:split]), super().compile(program[split:])

        def run():
            before()
            attention.out.handle[attention.positions.handle >= 4096] *= -1
            after()

        return run


def test_a_kernel_that_is_wrong_only_past_4096_positions_fails_the_full_check(monkeypatch):
    monkeypatch.setattr("ggtool.backends.reference.backend.ReferenceBackend", WrongWhenDeep)
    verdicts = examine(TRUNK, "reference", is_full=True, ctx_size=4160)
    assert failed(verdicts) == {"Depth"} and {"Back ends", "Exactness"} < having("passed", verdicts)


@pytest.mark.gpu
def test_a_sound_gpu_passes(monkeypatch):
    monkeypatch.setattr(select, "open_opencl", lambda *_: device_of("opencl"))
    monkeypatch.setattr(examination, "read_rate", lambda _: 1e10)
    verdicts = examine(TRUNK, "opencl", spec_type="none")
    assert not failed(verdicts) and having("passed", verdicts) == {"Language", "Exactness", "Back ends"}


@pytest.mark.gpu
@pytest.mark.parametrize(("extra_mib", "status"), [(1, "passed"), (64, "failed")])
def test_a_card_that_takes_more_than_the_plan_fails_the_memory(monkeypatch, extra_mib, status):
    fake_driver().reset()
    monkeypatch.setattr(GpuBackend, "build_every_kernel", lambda _: None)
    monkeypatch.setattr(GpuBackend, "warm_up", lambda gpu, _: gpu.device.allocate([Region(extra_mib << 20)], []))
    monkeypatch.setattr(examination, "measure_pace", lambda *_: None)
    with closing(Examination(Settings(model=str(TRUNK), backend="cuda", vram_reserve=8 << 20)).verdicts()) as verdicts:
        memory = next(verdict for verdict in verdicts if verdict.check == "Memory")
    assert memory.status == status and ("pass --vram-reserve" in str(memory.advice)) == (status == "failed")
