"""Gives the simulated card to each model's process that has this folder and `benchmarks` on its path."""

import os
import sys
from pathlib import Path

if any(argument.endswith(":host_model") for argument in sys.orig_argv):
    from traffic import card

    card.install(Path(os.environ["TRAFFIC_FOLDER"]), float(os.environ["TRAFFIC_PACE"]))
