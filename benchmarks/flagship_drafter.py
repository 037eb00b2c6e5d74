"""Write a DFlash2 drafter of the published shape, for the model that flagship.py writes.

    python benchmarks/flagship_drafter.py out.gguf [--type Q4_K_M] [--short-vocabulary]

The file is sparse: its weights are zeros and take no room. It has no tokenizer, so it fits any file of the 27B's shape.
"""

import argparse
from pathlib import Path
from typing import get_args

from support.flagship_drafter import write_drafter

from ggtool.weights.weight_types import DenseType


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--type", default="Q4_K_M", choices=get_args(DenseType))
    parser.add_argument("--short-vocabulary", action="store_true", help="give it an output of 98,304 rows, and d2t")
    options = parser.parse_args()
    write_drafter(options.output, options.short_vocabulary, options.type)


if __name__ == "__main__":
    main()
