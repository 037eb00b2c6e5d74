"""Check a GPU, then time each kernel and the whole 27B shape against its measured memory roof.

    python benchmarks/gpu.py [--backend cuda] [--recipe 12gb-262k] [--type PQ2_0] [--acceptance 0.7]
    python benchmarks/gpu.py --count [--cases chat slots] [--quick] [--folder DIR]

It needs no network, and 7 GB of disk for its model. PTQ1_0 runs in base 3 and PQ2_0 in two bits, so
the two types compare those layouts. The model's gates are F32, as Bonsai 2.5's are. It exits 1 if a check fails.

With --count it needs no card, no `cuda` extra and no disk, and prints JSON: the launches of one decode
row, and the waits and the host's time for a round of three MTP drafts. Under `traffic` it gives, for each case of
streamed requests to a simulated card, the graphs that were recorded meanwhile and the card's idle time in a round.
"""

import json
import random
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from gpu_count import N_DRAFTS, count, recipe_sampling
from synthetic import parser_for, synthetic_file
from traffic.cases import CASES, run_traffic

from ggtool.backends.check import EVERYTHING, disagreement, kernel_errors
from ggtool.backends.select import Target, open_target
from ggtool.engine.engine import Engine
from ggtool.engine.loading import load_engine
from ggtool.engine.request import Request
from ggtool.engine.settings import EngineSettings, Sampling
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.tensors import F32
from ggtool.measure.bench import VERIFY_WIDTHS, time_engine
from ggtool.measure.profile import PassTime, profile_lines, time_pass, with_read_rate
from ggtool.models.batch import Span
from ggtool.models.chooser import Rule
from ggtool.recipe.files import resolve_settings

DATA = Path(__file__).parent.parent / "tests" / "data"


def check(target: Target) -> None:
    if problem := disagreement(errors := kernel_errors(target.backend(), EVERYTHING)):
        sys.exit(problem)
    print(f"{len(errors)} kernel checks agree with the reference")
    golden = np.load(DATA / "bonsai-tiny.npz")
    tokens, expected, runs = golden["long_tokens"].tolist(), golden["long_logits"], []
    for width, vram_cells in ((300, None), (1, None), (5, 100), (12, 0), (40, 256)):
        settings = EngineSettings(
            n_ctx=512, kv_vram_cells=vram_cells, min_verify_rows=width, key_type="q8_0", value_type="q8_0"
        )
        engine, rows = load_engine(read_gguf(DATA / "bonsai-tiny.gguf"), settings, target), []
        for start in range(0, len(tokens), width):
            chunk = tokens[start : start + width]
            engine.trunk.run([Span(0, start, chunk, len(chunk))], [Rule()] * len(chunk))
            rows.append(engine.backend.read(engine.trunk.chooser.logits, len(chunk)))
        runs.append(np.vstack(rows))
        target.device.release()
    error, is_invariant = (
        np.linalg.norm(runs[0] - expected) / np.linalg.norm(expected),
        len({run.tobytes() for run in runs}) == 1,
    )
    print(f"golden logits: relative error {error:.4f}; same bits at every width and tier split: {is_invariant}")
    if not (error < 0.03 and is_invariant):
        sys.exit(1)


def profile(engine: Engine, width: int, position: int) -> PassTime:
    """Time one pass by kernel. Unread positions are zeros, and cost the same."""
    n_outputs = width if width <= max(VERIFY_WIDTHS) else 1
    rules = [Rule(temperature=1, top_k=20, top_p=0.95)] * n_outputs
    run = partial(engine.trunk.run, [Span(0, position, list(range(width)), n_outputs)], rules)
    run()  # prepares its launches
    return time_pass(engine.backend, run, n_repeats=3)


def reply_rate(engine: Engine, sampling: Sampling, n_tokens: int) -> tuple[float, float]:
    """Return tokens a second and tokens a round, through the whole engine. The first reply warms up."""
    for _ in range(2):
        *_, done = engine.generate(Request([1, 2, 3], replace(sampling, ignore_eos=True), n_tokens, cache_prompt=False))
    return (n_tokens - 1) / done.timings.predicted_seconds, (n_tokens - 1) / done.timings.n_rounds


def force_acceptance(engine: Engine, rate: float) -> None:
    """Random weights accept nothing. So each draft token is said to be the trunk's choice with that chance.

    The device and the host then do the work of a real round, replays included. The text is as much noise as before.
    """
    rounds, rng = engine._rounds, random.Random(0)
    settle = rounds._settle

    def settle_by_chance(slot, draft, choices):
        draft.tokens = [choice.token ^ (rng.random() >= rate) for choice in choices[: len(draft.tokens)]]
        settle(slot, draft, choices)

    rounds._settle = settle_by_chance


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--backend", default="auto", choices=["auto", "cuda", "opencl"])
    parser.add_argument("--recipe", default="12gb-262k")
    parser.add_argument("--type", default="PTQ1_0", choices=["PTQ1_0", "PQ2_0"])
    parser.add_argument("--model", type=Path, help="a grafted file to time instead")
    parser.add_argument("--acceptance", type=float, default=0.7, help="of each draft token, given those before it")
    parser.add_argument("--tokens", type=int, default=256, help="in the drafted reply")
    parser.add_argument("--count", action="store_true", help="count a pass and a round, without a card")
    parser.add_argument("--cases", nargs="*", default=list(CASES), choices=CASES, help="of traffic, with --count")
    parser.add_argument("--quick", action="store_true", help="with --count: do little work, for the counts alone")
    options = parser.parse_args()
    if options.count:
        counts = count(options.folder, options.recipe, options.layers, n_batches=1 if options.quick else 20)
        traffic = run_traffic(options.recipe, options.layers, options.cases, options.quick)
        return print(json.dumps(counts | {"traffic": traffic}))
    target = open_target(options.backend)
    if (device := target.device) is None:
        sys.exit(f"there is no GPU: {target.reason}")
    print(f"{device.info.name}, {device.info.driver}")
    check(target)

    file = read_gguf(options.model or synthetic_file(options, options.type, with_head=True, gate_type=F32))
    settings = replace(resolve_settings(options.recipe, {}).engine(), spec_type="draft-mtp", max_draft=N_DRAFTS)
    engine = load_engine(file, replace(settings, min_verify_rows=max(VERIFY_WIDTHS)), target)
    n_ctx, n_prefill = engine.plan.n_ctx, engine.plan.layout.prefill_rows
    print(f"{options.recipe}: {n_ctx:,} positions, {engine.plan.kv_vram_cells:,} in VRAM")
    report = time_engine(engine, n_prompt=n_prefill, n_decode=16, depth=0, n_repeats=3)
    print(f"prefill of {n_prefill}: {report.prefill_tokens_per_second:.0f} tok/s")
    print(f"decode: {report.decode_tokens_per_second:.1f} tok/s")
    print(f"verify of 4 rows: {report.verify_ms[4] / report.verify_ms[1]:.2f} plain steps")
    print(f"one draft: {report.draft_ms:.2f} ms")
    force_acceptance(engine, options.acceptance)
    rate, round_tokens = reply_rate(engine, recipe_sampling(options.recipe), options.tokens)
    print(f"{N_DRAFTS} drafts, acceptance forced to {options.acceptance}: {rate:.1f} tok/s, {round_tokens:.2f} a round")
    print(f"variants: {engine.backend.variants.chosen}")
    places = ((1, n_prefill), (4, n_prefill), (n_prefill, 0), (1, n_ctx // 4), (1, n_ctx - 1), (4, n_ctx - 4))
    passes = {f"{width} rows at {position:,}": profile(engine, width, position) for width, position in places}
    print(*profile_lines(with_read_rate(passes, engine.backend)), sep="\n")


if __name__ == "__main__":
    main()
