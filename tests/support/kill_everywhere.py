"""A script: for each point at which preparing RECIPE gives a file its name, kill it there and run it again.

Each pair of runs has caches of its own, FOLDER/N. Forking spares every run the imports.
"""

import itertools
import os
import signal
import sys
from pathlib import Path

import huggingface_hub

from ggtool.recipe.files import resolve_settings
from ggtool.resolve.preparation import prepare_files


def prepare(settings, fatal_point=None):
    """The exit status of a process that prepares the model."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    points = itertools.count()

    def kill_at_the_point(event, _):
        if event in ("os.rename", "os.symlink") and next(points) == fatal_point:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(kill_at_the_point)
    prepare_files(settings)
    os._exit(0)


def main(recipe, folder):
    settings = resolve_settings(recipe, {})
    huggingface_hub.get_session(), huggingface_hub.get_hf_file_metadata
    for point in itertools.count():
        home = Path(folder, str(point))
        os.environ["GGTOOL_CACHE"], huggingface_hub.constants.HF_HUB_CACHE = str(home / "cache"), str(home / "hub")
        if (status := prepare(settings, point)) == 0:
            return
        assert status == -signal.SIGKILL and prepare(settings) == 0, f"after a kill at point {point}"


if __name__ == "__main__":
    main(*sys.argv[1:])
