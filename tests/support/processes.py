"""The command and the server, as real processes."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

import httpx2
import psutil

from ggtool import system
from support.platforms import ask_to_stop

COMMAND = [sys.executable, "-m", "ggtool"]


def start(*arguments, env=os.environ, **options):
    return system.start_python([*COMMAND[1:], *map(str, arguments)], env, encoding="utf-8", **options)


def ggtool(*arguments, expect=0, **options):
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, encoding="utf-8", timeout=300, **options
    )
    assert result.returncode == expect, result.stderr
    return result


def ggtool_json(*arguments):
    return json.loads(ggtool(*arguments, "--json").stdout)


@contextmanager
def server(*arguments, **options):
    """Yields an HTTP client for a server on a free loopback port, and checks that it stops cleanly.

    The client also has the server's `process`, and its `log` as a list of lines.
    """
    with start("serve", "--port", 0, *arguments, stderr=subprocess.PIPE, **options) as process:
        log = []
        for line in process.stderr:
            log.append(line)
            if "listening on http" in line:
                break
        else:
            raise AssertionError("".join(log))
        drain = threading.Thread(target=lambda: log.extend(process.stderr))
        drain.start()
        try:
            with client_for(int(line.rpartition(":")[2])) as client:
                client.process, client.log = process, log
                yield client
        finally:
            ask_to_stop(process)
            drain.join()
    assert process.returncode == 0 and "Traceback" not in "".join(log), "".join(log)


def client_for(port):
    return httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)


def post(http, path, **body):
    response = http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def status_for_a_claim(http, path, n_bytes):
    """Return the status of a POST that announces a body of that size, and sends none of it."""
    with closing(HTTPConnection(http.base_url.host, http.base_url.port, timeout=120)) as connection:
        headers = {**http.headers, "content-length": str(n_bytes)}
        connection.request("POST", http.base_url.path.rstrip("/") + path, headers=headers)
        return connection.getresponse().status


def wait_until(condition):
    """The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def events(response):
    """The payloads of a stream of server-sent events."""
    assert response.headers["content-type"].startswith("text/event-stream")
    payloads = [line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: ")]
    return [payload if payload == "[DONE]" else json.loads(payload) for payload in payloads]


def model_processes(server_process):
    """Return the server's children that hold a model, as opposed to its workers."""
    found = []
    for child in psutil.Process(server_process.pid).children():
        with suppress(psutil.NoSuchProcess):
            found += [child] * any(argument.endswith(":host_model") for argument in child.cmdline())
    return found
