"""DFlash's blocks, and both drafters' rounds, against llama.cpp's recorded outputs."""

import numpy as np
import pytest
from support.backends import BACKENDS, relative_error
from support.engines import DFLASH2, GREEDY, engine_for, ids, write_plain_dflash
from support.files import DATA, TRUNK

from ggtool.engine.request import Request
from ggtool.models.batch import Span
from ggtool.models.chooser import Rule

EXACT = {"key_type": "f32", "value_type": "f32", "n_ctx": 512}


@pytest.fixture(params=["plain", "ternary"])
def files(request):
    """The trunk, the trunk with its head, and the DFlash2 drafter; each with its arrays."""
    if request.param == "plain":
        paths = [request.getfixturevalue("plain_trunk"), DATA / "qwen35-tiny-mtp.gguf", DATA / "dflash2-tiny.gguf"]
        return [(path, np.load(DATA / f"{path.stem}.npz")) for path in paths]
    head = (request.getfixturevalue("grafted"), np.load(DATA / "bonsai-tiny-head.npz"))
    return [(TRUNK, np.load(TRUNK.with_suffix(".npz"))), head, (DFLASH2, np.load(DFLASH2.with_suffix(".npz")))]


def read_prompt(engine, prompt):
    spans = [Span(0, 0, prompt)]
    engine.trunk.taps.select(range(len(prompt)))
    engine.trunk.run(spans, [])
    engine.models.dflash.ingest(spans)


def block_logits(engine, position, anchor, n_masks):
    model, n_rows = engine.models.dflash, 1 + n_masks
    model.run([Span(0, position, [anchor] + [model.shape.mask_token] * n_masks, n_rows)], [Rule()] * n_rows)
    return engine.backend.read(engine.trunk.chooser.logits, n_rows)


def lattice(engine, logits, anchor, candidates):
    """[row, candidate before, candidate], as recorded."""
    n_rows, k = candidates.shape
    before, after, hidden = engine.models.dflash.selector.factors([*candidates.ravel().tolist(), anchor], 1 + n_rows)
    before = np.vstack([before[-1:].repeat(k, axis=0), before[: (n_rows - 1) * k]]).reshape(n_rows, k, -1)
    scores = np.einsum("iar,ir,ibr->iab", before, hidden[1:], after[:-1].reshape(n_rows, k, -1))
    return scores + np.take_along_axis(logits[1:], candidates, axis=1)[:, None]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("prefix", ["short_", "long_"])
def test_dflash_blocks(files, backend, prefix, tmp_path):
    (trunk, golden), _, (drafter, arrays) = files
    prompt, anchor = golden[prefix + "tokens"].tolist(), int(golden[prefix + "greedy"][0])
    is_int8 = trunk == TRUNK and backend != "reference"

    def check(found, name):
        expected = arrays[prefix + name]
        assert relative_error(found, expected) < 0.03 if is_int8 else np.abs(found - expected).max() < 1e-3, name

    settings = EXACT | {"backend": backend, "spec_type": "draft-dflash", "prefill_rows": 300}
    engine = engine_for(trunk, drafter, **settings)
    read_prompt(engine, prompt)
    for name, n_masks in (("block", 7), ("small", 3)):
        check(logits := block_logits(engine, len(prompt), anchor, n_masks), f"{name}_logits")
        candidates = arrays[f"{prefix}{name}_candidates"]
        assert is_int8 or (np.sort(np.argsort(-logits[1:])[:, :8]) == np.sort(candidates)).all()
        check(lattice(engine, logits, anchor, candidates), f"{name}_scores")

    if prefix == "short_" or backend in ("reference", "cpu"):
        engine = engine_for(trunk, write_plain_dflash(drafter, tmp_path / "dflash.gguf"), **settings)
        read_prompt(engine, prompt)
        check(block_logits(engine, len(prompt), anchor, 7), "v1_logits")


def rounds_of(engine, prompt, n_tokens):
    """The reply, and each round's anchor position, draft and number accepted."""
    events, rounds, draft = [], [], engine.chain.draft
    job = engine.submit(Request(prompt, GREEDY, n_tokens), events.append)

    def recording(slots, is_alone):
        drafts = draft(slots, is_alone)
        rounds.extend([len(slot.consumed), own.tokens, -job.timings.n_accepted] for slot, own in drafts.items())
        return drafts

    engine.chain.draft = recording
    while not job.is_over:
        n_rounds = len(rounds)
        engine.step()
        for entry in rounds[n_rounds:]:
            entry[2] += job.timings.n_accepted
    return ids(events[:-1]), rounds


@pytest.mark.parametrize("name", ["draft-mtp", "draft-dflash"])
@pytest.mark.parametrize("prefix", ["short_", "long_"])
def test_the_rounds_are_those_of_the_golden_log(files, name, prefix):
    """With int8 activations the reply itself may differ, so the ternary set runs on the reference."""
    (trunk, golden), (grafted, log), (drafter, dflash_log) = files
    settings = EXACT | {"backend": "reference" if trunk == TRUNK else "cpu", "spec_type": name, "prefill_rows": 37}
    if name == "draft-mtp":
        engine = engine_for(grafted, max_draft=3, **settings)
    else:
        engine, log = engine_for(trunk, drafter, **settings), dflash_log
    reply, rounds = rounds_of(engine, golden[prefix + "tokens"].tolist(), 96)
    assert reply == golden[prefix + "greedy"].tolist()
    columns = (log[f"{prefix}round_{column}"] for column in ("pos", "draft", "accepted", "margin"))
    assert len(rounds) >= len(log[prefix + "round_pos"])
    for (position, draft, n_accepted), (*expected, margins) in zip(rounds, zip(*columns, strict=True), strict=False):
        n_clear = np.argmax([*(margins < 1e-3), True])
        assert (position, draft[:n_clear], n_accepted) == (expected[0], expected[1][:n_clear].tolist(), expected[2])


@pytest.mark.parametrize(("name", "n_masks"), [("block", 7), ("small", 3)])
def test_the_walk_gives_the_recorded_draft(files, name, n_masks):
    (trunk, golden), _, (drafter, arrays) = files
    engine = engine_for(trunk, drafter, "reference", spec_type="draft-dflash", max_draft=n_masks, **EXACT)
    assert rounds_of(engine, golden["short_tokens"].tolist(), 9)[1][0][1] == arrays[f"short_{name}_draft"].tolist()
