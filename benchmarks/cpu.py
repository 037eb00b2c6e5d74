"""ggtool against llama.cpp on the shape of the 27B, in alternating runs, beside the memory roof.

    pip install ".[peer]"
    python benchmarks/cpu.py --synth ../shared/tools/synth27b.py --folder /big/disk

The files hold random weights: PTQ1_0 with its rotation for ggtool, and TQ2_0, llama.cpp's fastest
ternary type, for llama.cpp. They take 13 GB, and are kept in the folder for the next run.
"""

import argparse
import json
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
from synthetic import parser_for, seconds, synthetic_file

PROMPT_TOKENS, DECODE_TOKENS = 64, 8
Figures = dict[str, float]


@numba.njit(nogil=True)
def _read_all(a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray) -> int:
    """Four distant streams keep more cache lines in flight than one does."""
    total = 0
    for i in range(len(a)):
        total ^= a[i] ^ b[i] ^ c[i] ^ d[i]
    return total


def read_bandwidth(n_threads: int) -> float:
    """The best of ten passes over 2 GB, in bytes a second."""
    words = np.ones((n_threads, 4, 62_500_007 // n_threads), np.int64)
    with ThreadPoolExecutor(n_threads) as pool:
        return words.nbytes / min(
            seconds(lambda: list(pool.map(lambda own: _read_all(*own), words))) for _ in range(10)
        )


def time_peer(path: Path, n_threads: int) -> Figures:
    import llama_cpp

    model = llama_cpp.Llama(str(path), n_ctx=512, n_threads=n_threads, n_threads_batch=n_threads, verbose=False)
    tokens = np.random.default_rng(0).integers(model.n_vocab(), size=PROMPT_TOKENS + DECODE_TOKENS).tolist()
    model.eval(tokens[:2])  # pages the weights in
    model.reset()
    prefill = seconds(lambda: model.eval(tokens[:PROMPT_TOKENS]))
    steps = [seconds(lambda token=token: model.eval([token])) for token in tokens[PROMPT_TOKENS:]]
    return {"prefill": PROMPT_TOKENS / prefill, "decode": 1 / statistics.median(steps)}


def json_from(*command: object) -> dict:
    """Each engine runs in a process of its own, so that neither's threads or memory outlive its turn."""
    return json.loads(subprocess.run([sys.executable, *map(str, command)], stdout=subprocess.PIPE, check=True).stdout)


def time_ours(path: Path, n_threads: int) -> Figures:
    sizes = ("-p", PROMPT_TOKENS, "-n", DECODE_TOKENS, "-r", 1)
    report = json_from("-m", "ggtool", "bench", "--backend", "cpu", "-m", path, "-t", n_threads, *sizes, "--json")
    print(report["backend"], file=sys.stderr)
    return {
        "prefill": report["prefill_tokens_per_second"],
        "decode": report["decode_tokens_per_second"],
        "verify_4_ms": report["verify_ms"]["4"],
    }


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--time-peer", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.time_peer:
        return print(json.dumps(time_peer(options.time_peer, options.threads)))

    our_file, peer_file = synthetic_file(options, "PTQ1_0"), synthetic_file(options, "TQ2_0")
    rounds = []
    for _ in range(options.rounds):
        ours = time_ours(our_file, options.threads)
        rounds.append((ours, json_from(__file__, "--time-peer", peer_file, "--threads", options.threads)))
        print(*rounds[-1], file=sys.stderr)
    ours, peer = (
        {key: statistics.median(run[key] for run in runs) for key in runs[0]} for runs in zip(*rounds, strict=True)
    )

    print(f"{'':<22}{'ggtool':>8}{'llama.cpp':>11}{'ratio':>8}")
    for label, key in (("decode, tok/s", "decode"), (f"prefill of {PROMPT_TOKENS}, tok/s", "prefill")):
        print(f"{label:<22}{ours[key]:>8.2f}{peer[key]:>11.2f}{ours[key] / peer[key]:>8.2f}")
    print(f"verify of 4 rows: {ours['verify_4_ms'] / 1000 * peer['decode']:.2f} of llama.cpp's one-row steps")
    print(f"read bandwidth: {read_bandwidth(options.threads) / 1e9:.1f} GB/s")


if __name__ == "__main__":
    main()
