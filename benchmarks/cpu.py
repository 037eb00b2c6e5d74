"""ggtool against llama.cpp on the CPU, as medians of alternating runs.

    pip install ".[peer]"
    python benchmarks/cpu.py --folder /big/disk --plot docs/cpu-speed.svg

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
    if "27b" in options.parts:
        runs["ours"] = "cpu_ours", shape("PTQ1_0", options.layers, prompts=PROMPTS, widths=WIDTHS, n_slots=N_SLOTS)
        if options.has_peer:
            runs["peer"] = "cpu_peer", shape("TQ2_0", options.layers, prompts=PROMPTS, widths=WIDTHS)
            runs["peer rotated"] = "cpu_peer", shape("Q2_0", options.layers, prompts=PROMPTS)
        if options.ik:
            twin = twin_file(options.folder, options.layers)
            runs["ik"] = "cpu_ik", Work(str(twin), options.threads, PROMPTS, program=options.ik)
    if "depth" in options.parts:
        ours = shape("PTQ1_0", 8, depth=DEPTH, n_steps=16)
        for kv_type in KV_TYPES:
            runs[f"ours {kv_type}"] = "cpu_ours", replace(ours, kv_type=kv_type)
            if options.has_peer:
                runs[f"peer {kv_type}"] = "cpu_peer", shape("TQ2_0", 8, depth=DEPTH, n_steps=16, kv_type=kv_type)
        for depth in SCALING_DEPTHS:
            runs[f"ours at {depth}"] = "cpu_ours", replace(ours, kv_type="q8_0", depth=depth)
    if "small" in options.parts:
        small = Work(str(small_file(options.folder)), options.threads, PROMPTS, n_steps=128)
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


def speed_rows(timings: Timings) -> Iterator[str]:
    passes = {"decode": 1} | {f"prefill {n}": n for n in PROMPTS}
    pairs = [
        ("27B shape", "ours", "peer", "TQ2_0"),
        ("27B shape", "ours", "peer rotated", "Q2_0"),
        ("27B shape", "ours", "ik", "IQ2_BN, in ik_llama.cpp"),
        *((f"8 layers at {DEPTH:,}, {kv} KV", f"ours {kv}", f"peer {kv}", "TQ2_0") for kv in KV_TYPES),
        ("SmolLM2-135M", "ours small", "peer small", "Q8_0"),
    ]
    yield "| Work | Peer's file | ggtool, tok/s | Peer, tok/s | Ratio |\n|---|---|---|---|---|"
    for label, our_run, peer_run, peer_type in pairs:
        for key, n_tokens in passes.items():
            if key in timings.get(peer_run, ()):
                ours, peer = n_tokens / timings[our_run][key], n_tokens / timings[peer_run][key]
                yield f"| {label}, {key} | {peer_type} | {ours:.2f} | {peer:.2f} | {ours / peer:.2f} |"


def remarks(timings: Timings) -> Iterator[str]:
    if ours := timings.get("ours"):
        step, peer = ours["decode"], timings.get("peer")
        yield f"decode: {1 / step:.2f} tok/s"
        for width in WIDTHS:
            cost = ours[f"verify {width}"]
            in_theirs = f", {cost / peer['decode']:.2f} of llama.cpp's" if peer else ""
            yield f"verify of {width} rows: {cost / step:.2f} of our steps{in_theirs}"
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

    passes = {"decode": 1} | {f"verify {n}": n for n in WIDTHS} | {f"prefill {n}": n for n in PROMPTS}
    labels = {"ours": "ggtool, PTQ1_0", "peer": "llama.cpp, TQ2_0", "peer rotated": "llama.cpp, Q2_0"}
    labels = {name: label for name, label in (labels | {"ik": "ik_llama.cpp, IQ2_BN"}).items() if name in timings}
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    for name, label in labels.items():
        speeds = {n: n / timings[name][key] for key, n in passes.items() if key in timings[name]}
        axes.plot(list(speeds), list(speeds.values()), "o-" if len(speeds) > 2 else "o", label=label)
    axes.set(xscale="log", xlabel="Rows in a pass of the 27B's shape", ylabel="Rows a second", ylim=(0, None))
    axes.set_xticks(list(passes.values()), [str(n) for n in passes.values()])
    axes.minorticks_off()
    axes.grid(axis="y", alpha=0.3)
    axes.legend(loc="center right")
    figure.savefig(path)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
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
    print(*speed_rows(timings), "", *remarks(timings), sep="\n")
    if options.plot:
        plot(timings, options.plot)


if __name__ == "__main__":
    main()
