"""Reads the manual, and follows its commands as a user would, with the demo model in Bonsai's place."""

import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from markdown_it import MarkdownIt

from ggtool.recipe.files import load_recipe
from support.platforms import ask_to_stop

ROOT = Path(__file__).parents[2]
README, WALK = ROOT / "README.md", ROOT / "docs/getting-started.md"
DEMO_MODEL = load_recipe("demo").settings["model"]
INSTALLS = ("uv tool install", "python3 -m venv")
_VARIABLES = {
    "LLAMA_ARG_SPEC_TYPE": "ngram-mod",  # so that no recipe fetches Bonsai's head
    "LLAMA_ARG_TEMP": "0",
    "LLAMA_ARG_N_PREDICT": "12",
    "LLAMA_ARG_THREADS": "1",
}
# Claude Code's stand-in sends one message, to where the variables tell it to.
_CLAUDE = r"""claude() {
  curl -f "$ANTHROPIC_BASE_URL/v1/messages" -H "Authorization: Bearer $ANTHROPIC_AUTH_TOKEN" -d '{"max_tokens": 12,
    "model": "'$ANTHROPIC_MODEL'", "messages": [{"role": "user", "content": "What is the capital of Spain?"}]}'
}"""


def blocks(page, language):
    tokens = MarkdownIt().parse(page.read_text("utf-8"))
    return [token.content for token in tokens if token.type == "fence" and token.info == language]


def lines(block):
    return block.replace("\\\n", " ").splitlines()


def commands(page):
    return [line for block in blocks(page, "sh") for line in lines(block)]


def service_command():
    """Return the command of the walk's systemd unit."""
    (unit,) = blocks(WALK, "ini")
    return next(line for line in lines(unit) if line.startswith("ExecStart=")).removeprefix("ExecStart=")


def _free_port():
    with closing(socket.create_server(("127.0.0.1", 0))) as listener:
        return listener.getsockname()[1]


class Reader(ExitStack):
    """Types commands into a shell in `folder`. A server runs until the next one starts, on a port of its own."""

    def __init__(self, folder, programs=Path(sys.executable).parent, **variables):
        super().__init__()
        self.port, self._folder, self._preamble = _free_port(), folder, [_CLAUDE]
        self.env = os.environ | _VARIABLES | variables | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
        self.env |= {"LLAMA_ARG_PORT": str(self.port), "GGTOOL_URL": f"http://127.0.0.1:{self.port}"}
        self.env["no_proxy"] = f"127.0.0.1,{os.environ.get('no_proxy', '')}"

    def _shell(self, command, **options):
        script = "\n".join([*self._preamble, command]).replace(":8080", f":{self.port}")
        script = re.sub(r"(--recipe auto)|--model bonsai-2\.5", rf"\1 --model {DEMO_MODEL}", script)
        return subprocess.Popen(["bash", "-ec", script], cwd=self._folder, env=self.env, encoding="utf-8", **options)

    @contextmanager
    def _serving(self, command):
        with self._shell(f"exec {command}", stderr=subprocess.PIPE) as process:
            log = ""
            while "listening on" not in log:
                log += (line := process.stderr.readline())
                assert line, log
            try:
                yield log
            finally:
                ask_to_stop(process)
                log += process.stderr.read()
        assert process.returncode == 0 and "Traceback" not in log, log

    def type(self, command, keys=""):
        """Run a command, and return its output, or for a server its log so far."""
        if command.startswith("systemctl --user enable --now"):
            command = service_command().replace("%h/.local/bin/", "")
        if command.startswith("ggtool serve"):
            self.close()
            return self.enter_context(self._serving(command))
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with self._shell(command, **pipes) as process:
            output, log = process.communicate(keys)
        assert process.returncode == 0, f"{command}\n{output}{log}"
        self._preamble += [command] * command.startswith("export ")
        return output


def follow_the_walk(reader):
    """Run each command after the installation, and check that the outputs are what the page says."""
    outputs = {command: reader.type(command) for command in commands(WALK) if not command.startswith(INSTALLS)}

    def output_of(pattern):
        (found,) = (output for command, output in outputs.items() if re.match(pattern, command))
        return found

    assert output_of("ggtool doctor$").splitlines()[-1].startswith("--backend auto is ")
    assert re.search(r"Exactness +passed", output_of("ggtool doctor --recipe"))
    assert "--recipe auto chose" in output_of("ggtool serve")
    assert "Paris" in output_of("ggtool chat") and "Rome" in output_of("curl") and "Madrid" in output_of("claude")
    assert re.search(r"bonsai +loaded .* 262,144", output_of("ggtool ps"))
    assert re.search(r"bonsai +sleeping", reader.type("ggtool ps"))  # after the page's `ggtool unload`
