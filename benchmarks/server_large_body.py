"""What a body of 28 MB does to `/health` and to the pace of a running reply, with and without `--models-dir`.

    python benchmarks/server_large_body.py

The model has the 27B's shape and vocabulary size, on the simulated card of `traffic`, and drafts with its head. The
reply's pace is taken alone and then while one body after another is sent, in turns. The body is JSON full of escaped
emoji, the slowest text to parse, and is refused as too long for the context once it has been parsed. As a control,
the pace is also taken beside a process that only spins: what that costs is the machine's doing, not the server's.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

from serving import poll_health, post, server
from traffic.cases import Writer, simulated_card
from traffic.model import list_words, write_model

from ggtool.formats.gguf_read import read_gguf
from ggtool.text.tokenizer import Tokenizer

CHAT = "/v1/chat/completions"
SPIN = "import sys, time\nend = time.monotonic() + float(sys.argv[1])\nwhile time.monotonic() < end: pass"
N_BODY_BYTES = 28_000_000
N_REPLY_TOKENS = 150_000


class Bystanders:
    """A streamed reply and a poll of `/health`, each on a thread."""

    def __init__(self, port: int) -> None:
        self.waits: list[float] = []
        self.is_over, self._port = False, port
        self._arrivals: list[tuple[float, int]] = []  # the time of each burst of the stream, and its tokens so far
        self.threads = [threading.Thread(target=target) for target in (self._read_reply, self._poll)]

    def _read_reply(self) -> None:
        body = {"model": "model", "prompt": "a", "seed": 1, "stream": True}
        with post(self._port, "/completion", body) as response:
            n_tokens = 0
            while not self.is_over and (data := response.read1(1 << 20)):
                n_tokens += data.count(b"\n\n")
                self._arrivals.append((time.perf_counter(), n_tokens))

    def _poll(self) -> None:
        for seconds in poll_health(self._port, 0.05, lambda: self.is_over):
            self.waits.append(seconds)

    def pace_since(self, start: float) -> float:
        """Return the tokens a second since `start`, between whole bursts of the stream."""
        n_seen = len(self._arrivals)
        while len(self._arrivals) == n_seen:
            assert self.threads[0].is_alive(), "the reply has ended"
            time.sleep(0.01)
        before = [arrival for arrival in self._arrivals if arrival[0] <= start] or self._arrivals[:1]
        (first, n_first), (last, n_last) = before[-1], self._arrivals[-1]
        return (n_last - n_first) / (last - first)


def send(port: int, body: bytes) -> None:
    with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("POST", CHAT, body)
        reply = connection.getresponse().read()
    assert b"exceed_context_size_error" in reply, reply


def measure(port: int, body: bytes, n_turns: int, seconds: float) -> str:
    send(port, body)  # loads the model, and starts the workers
    others, ratios, controls, waits = Bystanders(port), [], [], []
    for thread in others.threads:
        thread.start()
    try:
        time.sleep(seconds)
        for _ in range(n_turns):
            start = time.perf_counter()
            time.sleep(seconds)
            alone = others.pace_since(start)
            start, others.waits = time.perf_counter(), []
            while time.perf_counter() < start + seconds:
                send(port, body)
            ratios.append(others.pace_since(start) / alone)
            waits += others.waits
            start = time.perf_counter()
            subprocess.run([sys.executable, "-Sc", SPIN, str(seconds)], check=True)
            controls.append(others.pace_since(start) / alone)
    finally:
        others.is_over = True
        for thread in others.threads:
            thread.join()
    pace = f"{statistics.median(ratios):.1%} of its pace ({min(ratios):.1%} to {max(ratios):.1%}; {alone:.0f} tokens/s)"
    health = f"/health within {1000 * max(waits):.0f} ms, over {len(waits)} polls"
    return f"{health}; the reply keeps {pace}, and {statistics.median(controls):.1%} in the control"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=64)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3, help="at least, for each part of a turn")
    options = parser.parse_args()
    message = {"role": "user", "content": "🙂" * (N_BODY_BYTES // len(r"\ud83d\ude42"))}
    body = json.dumps({"model": "model", "messages": [message]}).encode()
    with tempfile.TemporaryDirectory() as name, simulated_card(folder := Path(name)):
        model = write_model(folder / "model.gguf", options.layers)
        reply = Writer(0, list_words()).text(N_REPLY_TOKENS)
        script = Tokenizer(read_gguf(model, header_only=True).metadata).encode(reply)
        (folder / "1.json").write_text(json.dumps(script))
        flags = ["--recipe", "12gb-262k", "--backend", "cuda", "--repack-cache", "off"]
        for flag, path in (("--model", model), ("--models-dir", folder)):
            with server(flag, path, *flags) as (port, _):
                print(f"{flag}: {measure(port, body, options.turns, options.seconds)}", flush=True)


if __name__ == "__main__":
    main()
