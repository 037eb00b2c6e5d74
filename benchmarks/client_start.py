"""How much later `ggtool chat --url U -p hi` prints its first token than a bare HTTP client gets it.

    python benchmarks/client_start.py [FLAGS OF SERVE]

The two alternate, and the command's time includes the start of Python. The result is the median of the differences.
"""

import argparse
import json
import statistics
import subprocess
import time

from serving import COMMAND, post, server

CHAT = {"messages": [{"role": "user", "content": "hi"}], "stream": True}


def bare_seconds(port: int) -> float:
    start = time.perf_counter()
    with post(port, "/v1/chat/completions", CHAT) as response:
        deltas = (json.loads(line[6:])["choices"][0]["delta"] for line in response if line.startswith(b"data: {"))
        arrivals = [time.perf_counter() for delta in deltas if delta.get("content")]
    return arrivals[0] - start


def command_seconds(port: int) -> float:
    command, start = [*COMMAND, "chat", "--url", f"127.0.0.1:{port}", "-p", "hi"], time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout
        process.stdout.read(1)
        seconds, (_, log) = time.perf_counter() - start, process.communicate()
    if process.returncode:
        raise SystemExit(log.decode())
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", type=int, default=11)
    options, server_flags = parser.parse_known_args()
    delays = []
    with server("-m", options.model, "--temp", 0, "-n", 8, "--reasoning", "off", *server_flags) as (port, _):
        bare_seconds(port)  # so that both find the prompt cached
        for _ in range(options.pairs):
            bare, whole = bare_seconds(port), command_seconds(port)
            delays.append(whole - bare)
            print(f"bare {bare:.3f} s, command {whole:.3f} s", flush=True)
    print(f"the command is {statistics.median(delays):.3f} s later, and at most {max(delays):.3f} s")


if __name__ == "__main__":
    main()
