"""What serving adds to a decode step: a streamed chat as its client sees it, against the pass that `bench` times.

    python benchmarks/server_overhead.py [FLAGS OF SERVE]

The two alternate, over the same positions and with no drafts, and each gives its mean time for a token. Where a
process's weights land in memory changes its speed by a few percent, so both load the model anew many times. The
result is the mean, over those loads, of the median of their pairs.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Iterator

from serving import post, server

from ggtool.measure.bench import RandomText
from ggtool.recipe.files import resolve_settings
from ggtool.resolve.loaded_model import load_model
from ggtool.resolve.resolved import resolve

N_TOKENS = 96
CHAT = {"messages": [{"role": "user", "content": "Tell a long story."}], "stream": True, "temperature": 0}


def served(port: int) -> tuple[float, int]:
    """Return the seconds for each token after the first, and the length of the prompt."""
    with post(port, "/v1/chat/completions", CHAT | {"max_tokens": 1 + N_TOKENS}) as response:
        arrivals = [(time.perf_counter(), data) for data in iter(response.read1, b"")]
    first = next(when for when, data in arrivals if b'"content":"' in data)
    last, data = next(arrival for arrival in arrivals if b'"timings"' in arrival[1])
    timings = json.loads(next(line for line in data.splitlines() if b'"timings"' in line)[6:])["timings"]
    if timings["predicted_n"] <= N_TOKENS:
        sys.exit("the model ended its story too soon")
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
    parser.add_argument("--loads", type=int, default=40)
    parser.add_argument("--pairs", type=int, default=5, help="for each load")
    options, flags = parser.parse_known_args()
    added: list[float] = []
    for _ in range(options.loads):
        times = list(pairs(options.model, options.threads, flags, options.pairs))
        added.append(statistics.median(whole / alone - 1 for alone, whole in times))
        alone, whole = (1000 * statistics.median(column) for column in zip(*times, strict=True))
        print(f"bare {alone:.2f} ms, served {whole:.2f} ms", flush=True)
    error = statistics.stdev(added) / len(added) ** 0.5
    print(f"serving adds {statistics.mean(added):.1%}, with a standard error of {error:.1%} over {len(added)} loads")


if __name__ == "__main__":
    main()
