"""Start a server for a benchmark, and talk to it with little work on the client's side."""

import json
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPResponse
from typing import Any

COMMAND = [sys.executable, "-m", "ggtool"]


@contextmanager
def server(*arguments: object) -> Iterator[tuple[int, int]]:
    """Yields its loopback port and its process id."""
    command = [*COMMAND, "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        log: list[str] = []
        while not log or not log[-1].startswith("listening on"):
            log.append(process.stderr.readline() or sys.exit("".join(log)))
        drain = threading.Thread(target=log.extend, args=(process.stderr,))
        drain.start()
        try:
            yield int(log[-1].rpartition(":")[2]), process.pid
        finally:
            process.terminate()
            drain.join()
    if process.returncode or any("Traceback" in line for line in log):
        sys.exit("".join(log))


@contextmanager
def post(port: int, path: str, body: dict[str, Any]) -> Iterator[HTTPResponse]:
    with closing(HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        connection.request("POST", path, json.dumps(body))
        with connection.getresponse() as response:
            yield response


def poll_health(port: int, pause: float, is_over: Callable[[], bool]) -> Iterator[float]:
    """Ask for `/health` again and again, and yield the seconds that each answer took."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        while not is_over():
            start = time.perf_counter()
            connection.request("GET", "/health")
            connection.getresponse().read()
            yield time.perf_counter() - start
            time.sleep(pause)
