"""llama.cpp loads the files that we write, and computes what we do. Needs the `peer` extra."""

import numpy as np
import pytest
from support.backends import Model, relative_error
from support.files import DATA, tied_variant

from ggtool.formats.gguf_read import read_gguf
from ggtool.rewrite.quantize.job import quantize
from ggtool.text.tokenizer import Tokenizer

llama_cpp = pytest.importorskip("llama_cpp")
TEXT = "Paris is big.  In 1889, 2,000,000 people didn't climb its tower—naïve!\n\n\tdef f(x): return x  12 \n"


def peer(path):
    return llama_cpp.Llama(str(path), n_ctx=512, logits_all=True, verbose=False)


def check_logits(path, tokens, record_property):
    model = peer(path)
    model.eval(tokens)
    theirs = np.array(model.scores[: len(tokens)])
    for backend in ("reference", "cpu"):
        ours = Model(path, backend).logits(tokens)
        error, agreement = relative_error(ours, theirs), (ours.argmax(axis=1) == theirs.argmax(axis=1)).mean()
        record_property(backend, f"relative error {error:.4f}, same top token {agreement:.1%}")
        # Both round their activations to int8, in different groups.
        assert error < 0.03 and agreement > 0.9


def test_our_q8_0_conversion_of_smollm2(tmp_path, record_property):
    path = tmp_path / "smollm2.gguf"
    quantize("hf:HuggingFaceTB/SmolLM2-135M-Instruct", "Q8_0", path)
    tokens = Tokenizer(read_gguf(path).metadata).encode(TEXT)
    assert tokens == peer(path).tokenize(TEXT.encode())
    check_logits(path, tokens, record_property)


@pytest.mark.parametrize("is_tied", [False, True], ids=["untied", "tied"])
def test_our_q2_0_repack_of_the_grafted_ternary_model(grafted, is_tied, tmp_path, record_property):
    quantize(str(tied_variant(grafted, tmp_path / "tied.gguf") if is_tied else grafted), "Q2_0", tmp_path / "q2_0.gguf")
    check_logits(tmp_path / "q2_0.gguf", np.load(DATA / "bonsai-tiny.npz")["long_tokens"].tolist(), record_property)
