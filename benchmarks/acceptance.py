"""How often a first draft token is accepted in each sampling mode, beside the most that any rule can reach.

python benchmarks/acceptance.py MODEL.gguf SMALLER.gguf
"""

import argparse
from pathlib import Path

import numpy as np

from ggtool.backends.sampling import cut
from ggtool.engine.request import Request
from ggtool.engine.settings import Sampling
from ggtool.measure.workloads import WORKLOADS
from ggtool.recipe.schema import Settings
from ggtool.resolve.loaded_model import load_model
from ggtool.resolve.resolved import resolve

CUTS = {"top_k": 20, "top_p": 0.95, "min_p": 0}  # those of the 27B's recipes


def distribution(logits, temperature):
    tokens, gaps = cut(logits, **CUTS)
    weights = np.bincount(tokens, np.exp(gaps / temperature), len(logits))
    return weights / weights.sum()


def record_first_rows(model, rows):
    """Keeps the first row of logits of each of the model's passes."""
    run, backend = model.run, model.recorder.backend

    def recording(spans, rules):
        choices = run(spans, rules)
        rows.extend(backend.read(model.chooser.logits, min(1, len(rules))))
        return choices

    model.run = recording


def measure(loaded, target_rows, draft_rows, temperature, n_rounds):
    """The share of drafts accepted, and the mean of Σ min(p, q) at the same positions."""
    accepted, bounds, seed = 0, [], 0
    while len(bounds) < n_rounds:
        text = WORKLOADS[("prose", "code")[seed % 2]]
        prompt = loaded.template.prompt([{"role": "user", "content": text}], {}).tokens
        job = loaded.engine.submit(Request(prompt, Sampling(temperature, **CUTS, seed=seed), 200), lambda _: None)
        while not job.is_over:
            n_drafted = job.timings.n_drafted
            target_rows.clear()
            draft_rows.clear()
            loaded.engine.step()
            if job.timings.n_drafted > n_drafted:
                p, q = (distribution(rows[-1], temperature) for rows in (target_rows, draft_rows))
                bounds.append(np.minimum(p, q).sum())
        accepted, seed = accepted + job.timings.n_accepted, seed + 1
    return accepted / len(bounds), np.mean(bounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("smaller")
    parser.add_argument("--rounds", type=int, default=800)
    options = parser.parse_args()
    for mode in ("greedy", "coupled", "probabilistic"):
        drafting = {"spec_type": "draft-simple", "spec_draft_n_max": 1, "spec_draft_sampling": mode}
        loaded = load_model(
            resolve(Settings(str(options.model), model_draft=options.smaller, ctx_size=1024, **drafting))
        )
        target_rows, draft_rows = [], []
        record_first_rows(loaded.engine.models.trunk, target_rows)
        record_first_rows(loaded.engine.models.small, draft_rows)
        for temperature in (0.3, 0.7, 1.0):
            accepted, bound = measure(loaded, target_rows, draft_rows, temperature, options.rounds)
            print(f"{mode:<14} temperature {temperature}: accepted {accepted:.3f}, Σ min(p, q) {bound:.3f}", flush=True)


if __name__ == "__main__":
    main()
