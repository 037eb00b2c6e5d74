"""The command and the server, as real processes."""

import json
import subprocess
import sys
import threading
from contextlib import contextmanager

import httpx2

COMMAND = [sys.executable, "-m", "ggtool"]


def ggtool(*arguments, expect=0, **options):
    result = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == expect, result.stderr
    return result


def ggtool_json(*arguments):
    return json.loads(ggtool(*arguments, "--json").stdout)


@contextmanager
def server(*arguments):
    """Yields an HTTP client for a server on a free loopback port, and checks that it stops cleanly."""
    command = [*COMMAND, "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        log = []
        for line in process.stderr:
            log.append(line)
            if line.startswith("listening on"):
                break
        else:
            raise AssertionError("".join(log))
        drain = threading.Thread(target=lambda: log.extend(process.stderr))
        drain.start()
        try:
            with httpx2.Client(base_url=line.split()[-1], timeout=120, trust_env=False) as client:
                yield client
        finally:
            process.terminate()
            drain.join()
    assert process.returncode == 0 and "Traceback" not in "".join(log), "".join(log)


def events(response):
    """The payloads of a stream of server-sent events."""
    assert response.headers["content-type"].startswith("text/event-stream")
    payloads = [line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: ")]
    return [payload if payload == "[DONE]" else json.loads(payload) for payload in payloads]
