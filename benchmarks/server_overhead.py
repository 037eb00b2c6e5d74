"""What serving adds to a decode step: a streamed chat as its client sees it, against the pass that `bench` times.

    python benchmarks/server_overhead.py [FLAGS OF SERVE]

The two alternate, over the same positions and with no drafts, and each gives its mean time for a token. Where a
process's weights land in memory changes its speed by a few percent, so both load the model anew several times.
"""

import argparse
import json
import statistics
import time
from collections.abc import Iterator

from serving import post, server

from ggtool.measure.bench import RandomText
from ggtool.recipe.files import resolve_settings
from ggtool.resolve.loaded_model import load_model
from ggtool.resolve.resolved import resolve

N_TOKENS = 96
CHAT = {"messages": [{"role": "user", "content": "Tell a long story."}], "stream": True, "ignore_eos": True}


def served(port: int) -> tuple[float, int]:
    """Return the seconds for each token after the first, and the length of the prompt."""
    with post(port, "/v1/chat/completions", CHAT | {"max_tokens": 1 + N_TOKENS, "temperature": 0}) as response:
        arrivals = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
    (first, _), (last, line) = arrivals[1], arrivals[-1]  # the very first has only the role
    timings = json.loads(line[6:])["timings"]
    return (last - first) / N_TOKENS, timings["cache_n"] + timings["prompt_n"]


def bare(text: RandomText, n_prompt: int) -> float:
    text.restart()
    text.prefill(n_prompt)
    start = time.perf_counter()
    for _ in range(N_TOKENS):
        text.verify(1)
    return (time.perf_counter() - start) / N_TOKENS


def pairs(model: str, threads: int, flags: list[str], n_pairs: int) -> Iterator[tuple[float, float]]:
    settings = resolve_settings(None, {"model": model, "threads": threads, "spec_type": "none"})
    with server("-m", model, "-t", threads, "--spec-type", "none", *flags) as (port, _):
        _, n_prompt = served(port)
        text = RandomText(load_model(resolve(settings)).engine, n_prompt + N_TOKENS)
        for _ in range(n_pairs):
            yield bare(text, n_prompt), served(port)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--loads", type=int, default=6)
    parser.add_argument("--pairs", type=int, default=10, help="for each load")
    options, flags = parser.parse_known_args()
    ratios: list[float] = []
    for _ in range(options.loads):
        times = list(pairs(options.model, options.threads, flags, options.pairs))
        ratios += [whole / alone for alone, whole in times]
        alone, whole = (1000 * statistics.median(column) for column in zip(*times, strict=True))
        print(f"bare {alone:.2f} ms, served {whole:.2f} ms", flush=True)
    low, median, high = statistics.quantiles(ratios)
    print(f"median ratio {median:.3f}; half of the {len(ratios)} pairs lie from {low:.3f} to {high:.3f}")


if __name__ == "__main__":
    main()
