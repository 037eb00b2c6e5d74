"""What the benchmarks share: their options, kept files of the 27B's shape, and the clock."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

from support.flagship import N_LAYERS, write_flagship

from ggtool.formats.tensors import BF16, TensorType


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("build"), help="keeps the model files for the next run")
    parser.add_argument("--layers", type=int, default=N_LAYERS)
    return parser


def synthetic_file(
    options: argparse.Namespace, type_name: str, with_head: bool = False, gate_type: TensorType = BF16
) -> Path:
    gates = f"-{gate_type.name}" * (gate_type != BF16)
    path = options.folder / f"synth-{options.layers}-{type_name}{gates}{'-mtp' * with_head}.gguf"
    if not path.exists():
        options.folder.mkdir(parents=True, exist_ok=True)
        write_flagship(path, type_name, options.layers, "both" if with_head else "trunk", gate_type=gate_type)
    return path
