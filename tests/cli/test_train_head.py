import subprocess
import sys

from support.files import TRUNK


def test_without_pytorch_the_command_names_the_extra(tmp_path):
    script = "import sys; sys.modules['torch'] = None; from ggtool.cli.app import main; main()"
    command = [sys.executable, "-c", script, "train-head", "-m", TRUNK, "-o", tmp_path / "head.gguf"]
    result = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert result.returncode == 1 and "`train` extra" in result.stderr
    assert not result.stdout and not list(tmp_path.iterdir())
