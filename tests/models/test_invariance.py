"""The arithmetic contract on a whole model: a token's logits are the same bits however they are reached."""

import numpy as np
import pytest
from support.backends import BACKENDS, Model, on_every_kernel_set, open_backend, same_bits
from support.files import DATA, TRUNK, rewrite, tied_variant

from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.tensors import F16, Q3_0, Q4_0, Q8_0
from ggtool.models.batch import Span

TOKENS = np.load(DATA / "bonsai-tiny.npz")["long_tokens"].tolist()


@pytest.mark.parametrize("kv_type", [F16, Q8_0, Q4_0, Q3_0], ids=lambda kind: kind.name)
def test_instruction_sets_and_threads_agree(kv_type):
    assert np.isfinite(
        on_every_kernel_set("cpu", lambda backend: Model(TRUNK, backend, kv_type=kv_type).logits(TOKENS[:21]))
    ).all()


@pytest.mark.parametrize(("backend", "n_tokens"), [("cpu", 300), ("reference", 40), ("opencl", 140), ("cuda", 140)])
@pytest.mark.parametrize("kv_type", [F16, Q4_0, Q3_0], ids=lambda kind: kind.name)
def test_chunks_tiers_neighbours_and_rejected_drafts_change_no_bit(backend, n_tokens, kv_type):
    # A coarse cache is first read at position 192, so the slow back ends go on from near there.
    position = 0 if kv_type == F16 or backend == "cpu" else 170
    n_tokens, n_kept = position + 40 if position else n_tokens, 0
    whole = Model(TRUNK, open_backend(backend, 1), kv_type=kv_type).logits(TOKENS[:n_tokens])
    model, rng = Model(TRUNK, backend, kv_type=kv_type, n_slots=2, vram_cells=37), np.random.default_rng(0)
    if position:
        model.run(model.trunk, [Span(1, 0, TOKENS[:position])])
    while position < n_tokens:
        true = TOKENS[position : min(n_tokens, position + rng.choice([1, 1, 2, 5, 9, 33]))]
        wrong = rng.integers(0, 512, rng.integers(0, 4)).tolist()
        n_accepted = min(len(true) - 1, int(rng.integers(0, 5)))
        ours = Span(1, position, true + wrong, len(true + wrong), n_kept, n_accepted + len(wrong))
        neighbour = Span(0, 0, rng.integers(0, 512, rng.integers(1, 5)).tolist())
        logits = model.run(model.trunk, [neighbour, ours] if rng.random() < 0.5 else [ours])
        assert same_bits(logits[: len(true)], whole[position : position + len(true)]), position
        position, n_kept = position + len(true), n_accepted


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_tied_rotated_output_is_the_embedding_listed_as_output(backend, tmp_path):
    embedding = read_gguf(TRUNK).tensors["token_embd.weight"]
    untied = rewrite(TRUNK, tmp_path / "untied.gguf", tensors={"output.weight": embedding})
    tied = tied_variant(TRUNK, tmp_path / "tied.gguf")
    assert same_bits(Model(tied, backend).logits(TOKENS[:5]), Model(untied, backend).logits(TOKENS[:5]))


@pytest.mark.parametrize(
    "span",
    [
        Span(1, 0, [1]),
        Span(0, 512, [1]),
        Span(0, 0, [512]),
        Span(0, 0, [-1]),
        Span(0, 0, []),
        Span(0, 0, [1] * 10, n_tentative=9),
    ],
)
def test_a_span_that_would_leave_the_buffers_is_refused(span):
    with pytest.raises(ValueError, match="does not fit"):
        Model(TRUNK, "cpu").trunk.run([span], [])
