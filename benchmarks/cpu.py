"""ggtool against llama.cpp on the CPU, as medians of alternating runs.

    pip install ".[peer]"
    python benchmarks/cpu.py --folder /big/disk --ik ik_llama.cpp/build/bin/llama-bench --plot docs/images/cpu-speed.svg

The 27B's files hold random weights: PTQ1_0 with its rotation for ggtool; for llama.cpp TQ2_0 and the
rotated Q2_0 that its users run, of which the faster depends on the processor. They take 23 GB, and are
kept in the folder for the next run.

`--ik` adds ik_llama.cpp, on an IQ2_BN file of 8 GB. That type has one scale for a row and no rotation, so
it cannot hold the real model and does a little less work.
"""

import argparse
import importlib.util
import json
import multiprocessing
import shutil
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from cpu_ik import twin_file
from cpu_work import Timing, Work
from synthetic import parser_for, synthetic_file

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, WIDTHS, N_SLOTS = (64, 512), (2, 3, 4, 8), 4
PEER_TYPES = ("TQ2_0", "Q2_0")
# The engines of the 27b part, by the name of their run.
LABELS = {
    "ours": "ggtool, PTQ1_0",
    **{f"peer {type_name}": f"llama.cpp, {type_name}" for type_name in PEER_TYPES},
    "ik": "ik_llama.cpp, IQ2_BN",
}
DEPTH, SCALING_DEPTHS, KV_TYPES = 16_384, (6_400, 64_000), ("q4_0", "q8_0")
PARTS = ("27b", "depth", "small")
Runs = dict[str, tuple[str, Work]]  # by name: the module of the engine, and its work
Timings = dict[str, Timing]


def small_file(folder: Path) -> Path:
    path = folder / "SmolLM2-135M-Q8_0.gguf"
    if not path.exists():
        command = ["-m", "ggtool", "quantize", f"hf:{SMALL_MODEL}", "--type", "Q8_0", "-o", str(path)]
        subprocess.run([sys.executable, *command], check=True, stdout=sys.stderr)
    return path


def plan_runs(options: argparse.Namespace) -> Runs:
    def shape(type_name: str, n_layers: int, **work: Any) -> Work:
        path = synthetic_file(argparse.Namespace(**vars(options) | {"layers": n_layers}), type_name)
        return Work(str(path), options.threads, **work)

    runs: Runs = {}
    prompts = tuple(options.prompts)
    if "27b" in options.parts:
        runs["ours"] = "cpu_ours", shape("PTQ1_0", options.layers, prompts=prompts, widths=WIDTHS, n_slots=N_SLOTS)
        for type_name in options.peer_types if options.has_peer else ():
            runs[f"peer {type_name}"] = "cpu_peer", shape(type_name, options.layers, prompts=prompts, widths=WIDTHS)
        if options.ik:
            twin = twin_file(options.folder, options.layers)
            runs["ik"] = "cpu_ik", Work(str(twin), options.threads, prompts, widths=WIDTHS, program=options.ik)
    if "depth" in options.parts:
        ours = shape("PTQ1_0", 8, depth=DEPTH, n_steps=16)
        for kv_type in KV_TYPES:
            runs[f"ours {kv_type}"] = "cpu_ours", replace(ours, kv_type=kv_type)
            if options.has_peer:
                runs[f"peer {kv_type}"] = "cpu_peer", shape("TQ2_0", 8, depth=DEPTH, n_steps=16, kv_type=kv_type)
        for depth in SCALING_DEPTHS:
            runs[f"ours at {depth}"] = "cpu_ours", replace(ours, kv_type="q8_0", depth=depth)
    if "small" in options.parts:
        small = Work(str(small_file(options.folder)), options.threads, prompts, n_steps=128)
        runs["ours small"] = "cpu_ours", small
        if options.has_peer:
            runs["peer small"] = "cpu_peer", small
    return runs


def _run(engine: str, work: Work) -> Timing:
    return importlib.import_module(engine).run(work)


def measure(runs: Runs, n_rounds: int) -> Timings:
    """Each run has a process of its own, so that no engine's threads or memory outlive its turn."""
    rounds: dict[str, list[Timing]] = defaultdict(list)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, run in list(runs.items()) * n_rounds:
            rounds[name].append(pool.submit(_run, *run).result())
            print(name, json.dumps(rounds[name][-1]), file=sys.stderr)
    return {
        name: {key: statistics.median(run[key] for run in each) for key in each[0]} for name, each in rounds.items()
    }


def speeds(timing: Timing) -> dict[str, float]:
    """Return the tokens a second of each pass that was timed, narrowest first."""
    passes = {key: n_tokens for key in timing if (n_tokens := tokens_in(key))}
    return {key: passes[key] / timing[key] for key in sorted(passes, key=passes.__getitem__)}


def tokens_in(key: str) -> int:
    """Return the tokens in the pass that a key names, such as "prefill 64", or 0 if it names no pass."""
    kind, _, count = key.partition(" ")
    return int(count or 1) if kind in ("decode", "verify", "prefill") else 0


def engine_table(timings: Timings) -> Iterator[str]:
    """Yield the 27b part, with a column for each engine."""
    columns = {label: speeds(timings[name]) for name, label in LABELS.items() if name in timings}
    yield f"| 27B shape, tok/s | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}"
    for key in columns[LABELS["ours"]]:
        yield f"| {key} | {' | '.join(f'{each[key]:.2f}' for each in columns.values())} |"


def ratio_table(timings: Timings) -> Iterator[str]:
    """Yield the other parts, in which llama.cpp is the only peer."""
    works = {kv: f"8 layers at {DEPTH:,}, {kv} KV" for kv in KV_TYPES} | {"small": "SmolLM2-135M"}
    if works := {name: label for name, label in works.items() if f"peer {name}" in timings}:
        yield "\n| Work, tok/s | ggtool | llama.cpp | Ratio |\n|---|---|---|---|"
    for name, label in works.items():
        for key, peer in speeds(timings[f"peer {name}"]).items():
            ours = speeds(timings[f"ours {name}"])[key]
            yield f"| {label}, {key} | {ours:.2f} | {peer:.2f} | {ours / peer:.2f} |"


def remarks(timings: Timings) -> Iterator[str]:
    if ours := timings.get("ours"):
        step = ours["decode"]
        yield f"{N_SLOTS} slots: {N_SLOTS * step / ours['every slot']:.2f} times the throughput of one"
        yield f"time outside native code: {ours['share outside native code']:.2%}"
        yield f"decode: {ours['bytes a second'] / 1e9:.1f} GB/s, {ours['share of the read roof']:.0%} of the read roof"
        yield f"integer roof: {ours['integer roof'] / 1e9:.0f} G multiply-adds a second"
    if f"ours at {SCALING_DEPTHS[0]}" in timings:
        near, far = (timings[f"ours at {depth}"] for depth in SCALING_DEPTHS)
        for key in ("attention", "KV bytes"):
            yield f"{key} from {SCALING_DEPTHS[0]:,} to {SCALING_DEPTHS[1]:,}: {far[key] / near[key]:.2f} times"


def plot(timings: Timings, path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    widths = list(map(tokens_in, speeds(timings["ours"])))
    for name in (name for name in LABELS if name in timings):
        axes.plot(widths, list(speeds(timings[name]).values()), "o-", label=LABELS[name])
    axes.set(xscale="log", xlabel="Tokens in one pass of the 27B's shape", ylabel="Tokens a second", ylim=(0, None))
    axes.set_xticks(widths, list(map(str, widths)))
    axes.minorticks_off()
    axes.grid(axis="y", alpha=0.3)
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--prompts", nargs="+", type=int, default=PROMPTS, help="their lengths, each above 8")
    parser.add_argument("--peer-types", nargs="+", choices=PEER_TYPES, default=PEER_TYPES, help="for the 27b part")
    parser.add_argument("--ik", metavar="PROGRAM", help="ik_llama.cpp's llama-bench, to add it to the 27b part")
    parser.add_argument("--plot", type=Path, help="draws the 27b part into this file")
    options = parser.parse_args()
    if (options.plot or options.ik) and "27b" not in options.parts:
        parser.error("--plot and --ik need the 27b part")
    if options.ik and not shutil.which(options.ik):
        parser.error(f"--ik: {options.ik} is not a program")
    options.has_peer = importlib.util.find_spec("llama_cpp") is not None
    if not options.has_peer:
        print('llama.cpp is left out; pip install ".[peer]" adds it', file=sys.stderr)
    timings = measure(plan_runs(options), options.rounds)
    print(*engine_table(timings) if "ours" in timings else (), *ratio_table(timings), "", *remarks(timings), sep="\n")
    if options.plot:
        plot(timings, options.plot)


if __name__ == "__main__":
    main()
