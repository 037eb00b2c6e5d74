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


def block_logits(engine, position, anchor, n_masks, rule=None):
    model = engine.models.dflash
    choices = model.run([model.block(0, position, anchor, n_masks)], [rule or Rule()])
    return engine.backend.read(model.logits, n_masks), choices


def scores_along_a_walk(engine, position, anchor, candidates, lattice, seed):
    """Return the scores that a hot walk gave its candidates, and the recorded ones after the same tokens."""
    temperature = 50
    _, choices = block_logits(engine, position, anchor, len(candidates), Rule(temperature, seed=seed))
    walked = engine.backend.read(engine.trunk.chooser.choices, len(choices))
    found, expected, before = [], [], 0
    for row, proposal in enumerate(map(dict, engine.models.dflash.proposals(len(choices)))):
        recorded, (token, score, _) = candidates[row].tolist(), walked[row]
        for place in (place for place, each in enumerate(recorded) if each in proposal):
            found.append(score + temperature * np.log(proposal[recorded[place]] / proposal[token]))
            expected.append(lattice[row, before, place])
        if token not in recorded:  # int8 activations may swap the last candidate for another
            break
        before = recorded.index(token)
    return np.array(found), np.array(expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("prefix", ["short_", "long_"])
def test_dflash_blocks(files, backend, prefix, tmp_path):
    (trunk, golden), _, (drafter, arrays) = files
    prompt, anchor = golden[prefix + "tokens"].tolist(), int(golden[prefix + "greedy"][0])
    is_int8 = backend == "cuda" or (trunk == TRUNK and backend != "reference")  # CUDA converts a drafter's floats

    def check(found, expected):
        assert relative_error(found, expected) < 0.03 if is_int8 else np.abs(found - expected).max() < 1e-3

    settings = EXACT | {"backend": backend, "spec_type": "draft-dflash", "prefill_rows": 300}
    engine = engine_for(trunk, drafter, **settings)
    read_prompt(engine, prompt)
    for name, n_masks in (("block", 7), ("small", 3)):
        candidates, lattice = (arrays[f"{prefix}{name}_{part}"] for part in ("candidates", "scores"))
        found, expected = scores_along_a_walk(engine, len(prompt), anchor, candidates, lattice, seed=n_masks)
        assert len(found) > 6 if is_int8 else len(found) == candidates.size
        check(found, expected)
        check(engine.backend.read(engine.models.dflash.logits, n_masks), arrays[f"{prefix}{name}_logits"][1:])

    if prefix == "short_" or backend in ("reference", "cpu"):
        engine = engine_for(trunk, write_plain_dflash(drafter, tmp_path / "dflash.gguf"), **settings)
        read_prompt(engine, prompt)
        check(block_logits(engine, len(prompt), anchor, 7)[0], arrays[prefix + "v1_logits"][1:])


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
