"""Gives the simulated card to every Python that has this folder and `benchmarks` on its path."""

import os
from pathlib import Path

from traffic import card

card.install(Path(os.environ["TRAFFIC_FOLDER"]), float(os.environ["TRAFFIC_PACE"]))
