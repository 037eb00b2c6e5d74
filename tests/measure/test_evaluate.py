"""`ggtool eval`, against figures worked out from llama.cpp's recorded logits."""

import json
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from support.backends import Model
from support.files import DATA, TRUNK, float_tensor, rewrite
from support.processes import ggtool

from ggtool.engine.settings import EngineSettings
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.metadata import Value, ValueType, boolean
from ggtool.measure.evaluate import evaluate
from ggtool.rewrite.quantize.job import quantize
from ggtool.text.tokenizer import Tokenizer
from ggtool.weights.codecs import read_floats

GOLDEN = np.load(DATA / "bonsai-tiny.npz")
TOKENS = GOLDEN["long_tokens"]
TEXT = Tokenizer(read_gguf(TRUNK).metadata).decode(TOKENS)


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    path = tmp_path_factory.mktemp("exact") / "f32.gguf"
    quantize(str(TRUNK), "F32", path)
    return path


def run(model, base=None, text=TEXT, n_chunks=None, **settings):
    settings = EngineSettings(**{"backend": "cpu"} | settings)
    return evaluate(read_gguf(model), text, settings, base and read_gguf(base), n_chunks)


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits.astype(np.float64), axis=1, keepdims=True)


def surprisals(logits, tokens):
    """Of the second half of one window."""
    rows = np.arange(len(tokens) // 2, len(tokens) - 1)
    return -log_softmax(logits)[rows, tokens[rows + 1]]


def test_perplexity_and_divergence_follow_from_the_golden_logits(exact, tmp_path):
    # Scaling the last norm scales the logits, and swapping two rows of the output swaps two tokens.
    tensors, favourite = read_gguf(exact).tensors, np.bincount(GOLDEN["long_logits"].argmax(axis=1)).argmax()
    order = np.arange(512)
    order[[0, favourite]] = favourite, 0
    changed = {
        "output_norm.weight": float_tensor("", read_floats(tensors["output_norm.weight"]) / 2),
        "output.weight": float_tensor("", read_floats(tensors["output.weight"])[order]),
    }
    report = run(rewrite(exact, tmp_path / "changed.gguf", tensors=changed), exact)

    base, logits = GOLDEN["long_logits"], GOLDEN["long_logits"][:, order] / 2
    p, q = log_softmax(base[150:299]), log_softmax(logits[150:299])
    divergences, ours = (np.exp(p) * (p - q)).sum(axis=1), surprisals(logits, TOKENS)
    assert (report.window, report.chunks, report.tokens) == (300, 1, 149)
    assert report.perplexity == pytest.approx(np.exp(ours.mean()), rel=2e-3)  # the cache is f16
    assert report.perplexity_error == pytest.approx(report.perplexity * ours.std(ddof=1) / 149**0.5, rel=2e-3)
    assert report.base.perplexity == pytest.approx(np.exp(surprisals(base, TOKENS).mean()), rel=2e-3)
    assert report.base.kl_divergence == pytest.approx(divergences.mean(), rel=2e-3)
    assert report.base.same_top_token == (p.argmax(axis=1) == q.argmax(axis=1)).mean() < 1


def test_each_window_starts_afresh_with_the_bos_that_the_model_wants(exact, tmp_path):
    path = rewrite(exact, tmp_path / "bos.gguf", {"tokenizer.ggml.add_bos_token": boolean(True)})
    bos, model = Tokenizer(read_gguf(path).metadata).bos, Model(path, "cpu")
    windows = np.array([bos, *TOKENS])[: 3 * 41].reshape(3, 41)
    windows[:, 0] = bos
    expected = np.exp(np.mean([surprisals(model.logits(window), window) for window in windows]))
    report = run(path, n_chunks=3, n_ctx=41, prefill_rows=7, key_type="f32", value_type="f32")
    assert (report.tokens, report.perplexity) == (60, pytest.approx(expected, rel=1e-5))


def test_a_model_against_itself_shows_what_its_cache_costs(exact):
    same, q8_0, q4_0 = (run(exact, exact, key_type=kind, value_type=kind).base for kind in ("f16", "q8_0", "q4_0"))
    assert same.kl_divergence < 1e-6 < q8_0.kl_divergence < q4_0.kl_divergence / 20
    assert same.same_top_token == 1 and same.perplexity == q4_0.perplexity


def test_what_cannot_be_scored_says_why(exact, tmp_path, monkeypatch):
    merges = read_gguf(TRUNK).metadata.get_list("tokenizer.ggml.merges", str)[:5]
    other = rewrite(TRUNK, tmp_path / "other.gguf", {"tokenizer.ggml.merges": Value.array(ValueType.STRING, merges)})
    broken = rewrite(TRUNK, tmp_path / "nan.gguf", tensors={"output_norm.weight": float_tensor("", np.full(256, 3e38))})
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    for arguments, message in (
        ({"model": TRUNK, "n_ctx": 512}, "the text has 300 tokens, and a window needs 512"),
        ({"model": TRUNK, "text": ""}, "the text has 0 tokens"),
        ({"model": TRUNK, "n_ctx": 3}, "too short to score"),
        ({"model": TRUNK, "base": other}, "reads the text as other tokens"),
        ({"model": TRUNK, "base": exact}, "logits need 152.6 kB"),
        ({"model": broken}, "NaN or infinite"),
    ):
        with pytest.raises(GgtoolError, match=message):
            run(**arguments)


def test_the_command_reads_a_text_however_it_was_saved(tmp_path):
    text = "The river turns north.\n<|im_end|> stays text.\n" * 3
    (tmp_path / "windows.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "utf-16.txt").write_text(text, encoding="utf-16")
    expected = run(TRUNK, TRUNK, text, key_type="q4_0")
    assert expected.window == len(Tokenizer(read_gguf(TRUNK).metadata).encode(text, parse_special=False))

    arguments = ("eval", "-m", TRUNK, "--base", TRUNK, "--backend", "cpu", "-ctk", "q4_0", "--text")
    report = json.loads(ggtool(*arguments, tmp_path / "windows.txt", "--json").stdout)
    assert (report["perplexity"], report["base"]["kl_divergence"]) == (expected.perplexity, expected.base.kl_divergence)
    table = ggtool(*arguments, "-", input=text, env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout
    assert f"KL divergence    {expected.base.kl_divergence:.6f} ± " in table
    assert "save it as UTF-8" in ggtool(*arguments, tmp_path / "utf-16.txt", expect=1).stderr
