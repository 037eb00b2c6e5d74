"""Seconds until `/health` answers, and decoding speed, with and without the kernel-order cache.

    python benchmarks/start.py --folder /big/disk

The model has the 27B's shapes, a Q8_0 head and random weights. It and its cache take 14 GB in the folder.
"""

import json
import os
import socket
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx2
from synthetic import parser_for, synthetic_file

COMMAND = [sys.executable, "-m", "ggtool"]


def time_start(flags: list[str], cache: Path) -> dict[str, float]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    client = httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)
    command = [*COMMAND, "serve", *flags, "--repack-cache", "off", "--port", str(port)]
    command += ["--spec-draft-depth-max", "1"]  # the head is loaded, but random weights would make useless drafts
    start = time.perf_counter()
    with client, subprocess.Popen(command, env=os.environ | {"GGTOOL_CACHE": str(cache)}) as server:
        try:
            while server.poll() is None:
                with suppress(httpx2.ConnectError):
                    if client.get("/health").status_code == 200:
                        break
                time.sleep(0.05)
            ready = time.perf_counter() - start
            client.post("/completion", json={"prompt": "a", "n_predict": 1}).raise_for_status()
            answered = time.perf_counter() - start
            longer = {"prompt": "a", "n_predict": 20, "ignore_eos": True}
            rate = client.post("/completion", json=longer).json()["timings"]["predicted_per_second"]
        finally:
            server.terminate()
    return {"seconds_to_health": ready, "seconds_to_first_token": answered, "tokens_per_second": rate}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    flags = ["--recipe", "cpu", "-m", str(synthetic_file(options, "PTQ1_0", with_head=True))]
    caches = {"mapped": options.folder / "cache", "repacking": options.folder / "no-cache"}
    variables = os.environ | {"GGTOOL_CACHE": str(caches["mapped"])}
    subprocess.run([*COMMAND, "pull", *flags], env=variables, stdout=subprocess.DEVNULL, check=True)
    report = {}
    for name, cache in caches.items():
        runs = [time_start(flags, cache) for _ in range(options.rounds)]
        report[name] = {figure: statistics.median(run[figure] for run in runs) for figure in runs[0]}
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
