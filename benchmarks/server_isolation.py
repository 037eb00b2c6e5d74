"""What a costly request does to `/health` and to a reply in the other slot, and how its cost grows with its size.

    python benchmarks/server_isolation.py

The default model is the tests' tiny one, whose passes are so short that any stall shows. The neighbour's pace is
taken before each input and during it. An input that is over at once is repeated for `--seconds`, and one that
would go on is left then.
"""

import argparse
import json
import os
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

from serving import poll_health, post, server
from support.costly_requests import costly_inputs, messages, properties

TINY = Path(__file__).parent.parent / "tests/data/bonsai-tiny.gguf"
NEIGHBOUR = {"prompt": "a", "n_predict": 1000, "ignore_eos": True, "stream": True, "temperature": 0}


class Bystanders:
    """A neighbour that generates without end, and a poll of `/health`."""

    def __init__(self, port: int) -> None:
        self.n_tokens, self.waits, self._port, self._is_over = 0, [0.0], port, False

    def _generate(self) -> None:
        while not self._is_over:
            with post(self._port, "/completion", NEIGHBOUR) as response:
                for line in response:
                    self.n_tokens += line.startswith(b"data:")

    def _poll(self) -> None:
        for seconds in poll_health(self._port, 0.02, lambda: self._is_over):
            self.waits.append(seconds)

    @contextmanager
    def running(self) -> Iterator[None]:
        threads = [threading.Thread(target=target) for target in (self._generate, self._poll)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._is_over = True
            for thread in threads:
                thread.join()


def send(port: int, path: str, body: bytes, seconds: float = 0, pause: float = 0) -> tuple[int, float]:
    """The status, and how long that took. The reply is read after `pause`, a stream for no more than `seconds`."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        start = time.perf_counter()
        connection.request("POST", path, body)
        response, elapsed = connection.getresponse(), time.perf_counter() - start
        time.sleep(pause)
        deadline = time.perf_counter() + (seconds if "event-stream" in response.headers["content-type"] else 60)
        with suppress(TimeoutError):
            while response.read1(1 << 20) and time.perf_counter() < deadline:
                pass
        return response.status, elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=TINY)
    parser.add_argument("--threads", default="1")
    parser.add_argument("--seconds", type=float, default=2)
    options = parser.parse_args()
    flags = [
        "-m",
        options.model,
        "--backend",
        "cpu",
        "-t",
        options.threads,
        "-np",
        2,
        "-c",
        16384,
        "--spec-type",
        "none",
    ]
    with server(*flags) as (port, _):
        send(port, "/completion", json.dumps(properties(1)).encode())  # starts a worker
        for name, path, make, count in (
            ("properties", "/completion", properties, 100),
            ("messages", "/v1/messages/count_tokens", messages, 3000),
        ):
            small, large = (
                statistics.median(send(port, path, json.dumps(make(n)).encode())[1] for _ in range(7))
                for n in (count, 10 * count)
            )
            print(f"{count} {name}: {small:.3f} s; ten times as many: {large:.3f} s, {large / small:.1f} times as long")

        inputs = [(name, path, json.dumps(body).encode()) for name, path, body in costly_inputs()]
        with (others := Bystanders(port)).running():
            for name, path, body in inputs:
                n_before = others.n_tokens
                time.sleep(options.seconds)
                start, n_start, others.waits = time.perf_counter(), others.n_tokens, [0.0]
                status, seconds = send(port, path, body, options.seconds, pause=2 * options.seconds * ("late" in name))
                while time.perf_counter() < start + options.seconds:
                    send(port, path, body)
                pace = (others.n_tokens - n_start) / (time.perf_counter() - start)
                slowdown = (n_start - n_before) / options.seconds / max(pace, 1e-9)
                print(
                    f"{name:38} {status} in {seconds:5.2f} s; /health at most {1000 * max(others.waits):4.0f} ms; "
                    f"neighbour {slowdown:.1f} times slower",
                    flush=True,
                )
    print(f"load average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
