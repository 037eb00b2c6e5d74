import logging
import threading
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.files import CHAT_TEMPLATE, ENCODER, TRUNK
from support.scripted import threaded_server
from typer.testing import CliRunner

from ggtool.cli.app import app
from ggtool.recipe.schema import Settings

KEY = "a-sécret"


@pytest.fixture(scope="module")
def http():
    """A server in this process. Its `flags` make a command use it, and `local_flags` load the same model."""
    shared = {"ctx_size": 8192, "parallel": 4, "chat_template_file": str(CHAT_TEMPLATE), "mmproj": str(ENCODER)}
    settings = Settings(str(TRUNK), backend="cpu", threads=1, spec_type="none", temp=0, n_predict=12, **shared)
    with threaded_server(settings, [KEY]) as client:
        client.key, client.headers["x-api-key"] = KEY, KEY
        client.flags = ["--url", client.base_url, "--api-key", KEY]
        client.local_flags = [TRUNK, "--backend", "cpu", "-t", 1, "--spec-type", "none", "--temp", 0, "-n", 12]
        client.local_chat_flags = [*client.local_flags, "-c", 8192, "--chat-template-file", CHAT_TEMPLATE]
        yield client


@pytest.fixture
def command(monkeypatch, caplog):
    """Runs a command in this process, and returns what it printed. A GgtoolError is raised."""
    caplog.set_level(logging.INFO)
    monkeypatch.setattr("ggtool.cli.chat._only_message", str)  # the runner's standard input has no descriptor

    def run(*arguments, expect=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == expect, result.output
        return result.stderr if expect == 2 else result.stdout

    return run


@pytest.fixture
def proxy(http):
    """Stands before the server. It meets chat completions with its `faults` first: a status, or bytes to send."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            server.paths.append(self.path)
            fault = server.faults.popleft() if self.path.endswith("/completions") and server.faults else None
            if isinstance(fault, bytes):
                return self.wfile.write(fault)
            reply = None if fault else http.request(self.command, self.path, content=body)
            self.send_response_only(fault or reply.status_code)
            self.send_header("Retry-After", "0")
            self.send_header("Location", f"{server.url}/elsewhere")
            self.end_headers()
            self.wfile.write(b"<h1>Sorry</h1>" if fault else reply.content)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.faults, server.paths, server.url = deque(), [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
