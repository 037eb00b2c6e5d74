"""Both back ends against llama.cpp's recorded outputs. tests/data/README.md describes the arrays."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from support.backends import BACKENDS, FAST_BACKENDS, Model, relative_error
from support.files import DATA

from ggtool.formats.tensors import F16, Q4_0, Q8_0
from ggtool.models.batch import Span


@dataclass
class Case:
    path: Path
    backend: str
    arrays: dict
    is_int8: bool  # the fast back ends round activations for quantized weights

    def __getitem__(self, name):
        return self.arrays[name]

    def check(self, found, name):
        if self.is_int8:
            assert relative_error(found, self[name]) < 0.03, name
        else:
            assert np.abs(found - self[name]).max() < 1e-3, name


@pytest.fixture(
    params=[(s, b, p) for s in ("plain", "ternary") for b in BACKENDS for p in ("short_", "long_")], ids="-".join
)
def case(request):
    family, backend, prefix = request.param
    if family == "plain":
        path, records = DATA / "qwen35-tiny-mtp.gguf", [DATA / "qwen35-tiny.npz", DATA / "qwen35-tiny-mtp.npz"]
    else:
        path, records = request.getfixturevalue("grafted"), [DATA / "bonsai-tiny.npz", DATA / "bonsai-tiny-head.npz"]
    arrays = {
        name.removeprefix(prefix): array
        for r in records
        for name, array in np.load(r).items()
        if name.startswith(prefix)
    }
    return Case(path, backend, arrays, family == "ternary" and backend != "reference")


def check_chain(case, model, position):
    logits, hidden = [], []
    for step, token in enumerate([case["greedy"][0], *case["chain_tokens"][:-1]]):
        logits.append(model.logits([token], position + step, model.head))
        hidden.append(model.hidden(1))
    case.check(np.vstack(logits), "chain_logits")
    case.check(np.vstack(hidden), "chain_hidden")


def read_by_trunk(model, tokens, position):
    logits = model.logits(tokens, position)
    model.head.remember(range(len(tokens)), [Span(0, position, tokens)])
    return logits


def check_rounds(case, model, sequence, n_read):
    """Catch-up rows ride in each round's first draft pass. Returns the trunk's logits from `n_read` on."""
    n_true, first_logits, trunk_logits = n_read, [], []
    for anchor, draft, margins in zip(
        case["round_pos"].tolist(), case["round_draft"], case["round_margin"], strict=True
    ):
        if anchor > n_read:
            trunk_logits.append(read_by_trunk(model, sequence[n_read:anchor], n_read))
        first_logits.append(model.run(model.head, [Span(0, n_true, sequence[n_true : anchor + 1], n_outputs=1)]))
        n_read, n_true = anchor, anchor + 1
        chain = [first_logits[-1], *(model.logits([t], anchor + 1 + i, model.head) for i, t in enumerate(draft[:-1]))]
        is_clear = margins > (0.5 if case.is_int8 else 1e-3)
        assert (np.vstack(chain).argmax(axis=1) == draft)[is_clear].all()
    case.check(np.vstack(first_logits), "round_logits")
    return [*trunk_logits, model.logits(sequence[n_read:-1], n_read)]


def test_trunk_and_head(case):
    model, prompt = Model(case.path, case.backend, with_head=True), case["tokens"].tolist()
    logits = read_by_trunk(model, prompt, 0)
    case.check(logits, "logits")
    case.check(hidden := model.hidden(len(prompt)), "hidden")
    case.check(model.logits(prompt, part=model.head), "prompt_logits")

    # Those output rows left the head's own states in its ring, so the trunk's go back in.
    model.backend.write(model.trunk.hidden, hidden)
    model.head.remember(range(len(prompt)), [Span(0, 0, prompt)])
    check_chain(case, model, len(prompt))
    steps = np.vstack([logits[-1:], *check_rounds(case, model, prompt + case["greedy"].tolist(), len(prompt))])
    case.check(steps, "greedy_logits")
    assert case.is_int8 or steps.argmax(axis=1).tolist() == case["greedy"].tolist()


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_default_f16_cache_is_within_the_f16_tolerance(plain_trunk, backend):
    golden = np.load(DATA / "qwen35-tiny.npz")
    logits = Model(plain_trunk, backend, kv_type=F16).logits(golden["long_tokens"])
    assert np.abs(logits - golden["long_logits"]).max() < 3e-2


@pytest.mark.parametrize(
    ("name", "kind", "tolerance"),
    [("cpu", F16, 0.03), ("cpu", Q8_0, 0.03), *((name, Q4_0, 0.08) for name in FAST_BACKENDS)],
)
def test_smaller_caches_stay_close(name, grafted, kind, tolerance):
    golden = np.load(DATA / "bonsai-tiny.npz")
    assert (
        relative_error(Model(grafted, name, kv_type=kind).logits(golden["long_tokens"]), golden["long_logits"])
        < tolerance
    )
