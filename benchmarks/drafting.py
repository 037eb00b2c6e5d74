"""`auto` against plain decoding and every fixed draft length, finely enough to tell a few percent apart.

    python benchmarks/drafting.py MODEL.gguf SMALLER.gguf

The workloads and settings are those of `ggtool bench --spec`. Here each setting has an engine of its own,
and they take turns every few tokens, so that a shared machine's changing load falls on all alike.
"""

import argparse
import random
import time
from dataclasses import replace

from synthetic import seconds

from ggtool.engine.engine import Engine
from ggtool.engine.request import Request
from ggtool.engine.settings import Sampling
from ggtool.measure.draft_bench import flags_of, variants_of
from ggtool.measure.workloads import WORKLOADS
from ggtool.recipe.schema import Settings
from ggtool.resolve.loaded_model import load_model
from ggtool.resolve.resolved import resolve

TURN_TOKENS = 4
SETTLING_SECONDS = 0.002  # until the last engine's threads stop spinning


def race(engines: list[Engine], request: Request) -> list[float]:
    """Each engine's seconds for the reply."""
    jobs, spent = [engine.submit(request, lambda _: None) for engine in engines], [0.0] * len(engines)
    for engine, job in zip(engines, jobs, strict=True):
        while not job.is_decoding:
            engine.step()
    for mark in range(TURN_TOKENS, request.max_tokens + TURN_TOKENS, TURN_TOKENS):
        for index in random.sample(range(len(jobs)), len(jobs)):
            time.sleep(SETTLING_SECONDS)
            while not jobs[index].is_over and jobs[index].timings.n_predicted < mark:
                spent[index] += seconds(engines[index].step)
    if any(job.tokens != jobs[0].tokens for job in jobs):
        raise SystemExit("drafting changed the text")
    for engine in engines:
        engine.erase_slot(0)
    return spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("smaller")
    parser.add_argument("--tokens", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    options = parser.parse_args()
    # From the kernel-order cache, all the engines read the same memory.
    base = Settings(model=options.model, model_draft=options.smaller, backend="cpu", ctx_size=2048, repack_cache="on")
    variants = list(variants_of(["draft-simple"]))
    models = [load_model(resolve(replace(base, **variant))) for variant in variants]
    speed_ups = {}
    for workload in options.workloads:
        prompt = models[0].template.prompt([{"role": "user", "content": WORKLOADS[workload]}], {}).tokens
        request = Request(prompt, Sampling(temperature=0), options.tokens)
        rounds = [race([model.engine for model in models], request) for _ in range(options.rounds)]
        totals = list(map(sum, zip(*rounds, strict=True)))
        speed_ups[workload] = [totals[0] / total for total in totals]
    print(*(f"{workload:>6}" for workload in speed_ups))
    for variant, *row in zip(variants, *speed_ups.values(), strict=True):
        print(*(f"{speed_up:>6.2f}" for speed_up in row), flags_of(variant))


if __name__ == "__main__":
    main()
