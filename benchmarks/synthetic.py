"""Files of the 27B's shapes with random weights, and the clock. Both benchmarks use them."""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--synth", type=Path, default=Path("../shared/tools/synth27b.py"), help="writes the files")
    parser.add_argument("--folder", type=Path, default=Path("build"), help="keeps them for the next run")
    parser.add_argument("--layers", type=int, default=64)
    return parser


def synthetic_file(options: argparse.Namespace, type_name: str, with_head: bool = False) -> Path:
    path = options.folder / f"synth-{options.layers}-{type_name}{'-mtp' * with_head}.gguf"
    if not path.exists():
        options.folder.mkdir(parents=True, exist_ok=True)
        trunk, head = path.with_suffix(".part"), path.with_suffix(".head")
        command = [sys.executable, options.synth, trunk, "--type", type_name, "--layers", str(options.layers)]
        subprocess.run(command + ["--head", head] * with_head, check=True)
        if with_head:
            subprocess.run([sys.executable, "-m", "ggtool", "graft", trunk, "--head", head, "-o", path], check=True)
            trunk.unlink()
            head.unlink()
        else:
            trunk.rename(path)
    return path
