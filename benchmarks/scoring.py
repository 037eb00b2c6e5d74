"""What scoring a prompt through `/v1/completions` adds to reading it, in time and in memory, as the prompt grows.

    python benchmarks/scoring.py [FLAGS OF SERVE]

Attention makes reading itself slow down with depth. So the figure to watch is the time added for each token.
"""

import argparse
import json
import random
import time

import psutil
from serving import post, server
from support.files import TRUNK


def seconds(port: int, prompt: list[int], **options: object) -> float:
    start = time.perf_counter()
    with post(port, "/v1/completions", {"prompt": prompt, "max_tokens": 0, "cache_prompt": False} | options) as reply:
        data = reply.read()
    elapsed, (choice,) = time.perf_counter() - start, json.loads(data)["choices"]
    assert not options or len(choice["logprobs"]["token_logprobs"]) == len(prompt)
    return elapsed


def model_megabytes(server_pid: int) -> float:
    """Return the resident memory of the server's largest child, which holds the model."""
    return max(child.memory_info().rss for child in psutil.Process(server_pid).children()) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=str(TRUNK))
    parser.add_argument("--lengths", type=int, nargs="+", default=[4096, 8192, 16384, 32768])
    options, flags = parser.parse_known_args()
    with server("-m", options.model, "-c", max(options.lengths) + 1, "--cache-ram", 0, *flags) as (port, pid):
        for length in options.lengths:
            prompt = random.Random(length).choices(range(32, 127), k=length)
            read, before = seconds(port, prompt), model_megabytes(pid)
            scored = seconds(port, prompt, echo=True, logprobs=1)
            print(
                f"{length:6} tokens: read in {read:.2f} s, scored in {scored:.2f} s, "
                f"{1e6 * (scored - read) / length:.0f} µs more a token, {model_megabytes(pid) - before:+.1f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
