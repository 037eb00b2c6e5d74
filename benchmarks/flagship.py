"""Write a GGUF with the shapes of Ternary-Bonsai-2-27B and random weights. Its text is noise.

    python benchmarks/flagship.py out.gguf [--type PTQ1_0] [--layers 64] [--part trunk] [--content random]

PTQ1_0, PQ2_0 and Q2_0 files are rotated, as the real ones are. TQ1_0 and TQ2_0 files are not. Stock llama.cpp
loads the last three. The head is Q8_0. A `sparse` file has zeros for weights, and takes no room. A `header` has
neither weights nor tokenizer, and is enough for a memory plan.
"""

import argparse
from pathlib import Path
from typing import get_args

from support.flagship import N_LAYERS, Content, Part, write_flagship

from ggtool.formats.tensors import TERNARY_TYPES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--type", default="PTQ1_0", choices=[kind.name for kind in TERNARY_TYPES])
    parser.add_argument("--layers", type=int, default=N_LAYERS, choices=range(4, N_LAYERS + 1, 4), metavar="4..64")
    parser.add_argument("--part", default="trunk", choices=get_args(Part), help="`both` is a trunk with its head")
    parser.add_argument("--content", default="random", choices=get_args(Content))
    options = parser.parse_args()
    write_flagship(options.output, options.type, options.layers, options.part, options.content)


if __name__ == "__main__":
    main()
