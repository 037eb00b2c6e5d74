"""ik_llama.cpp's side of `cpu.py`: a twin of the 27B in its ternary type, timed by its own `llama-bench`."""

import json
import math
import subprocess
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from cpu_work import Timing, Work
from support.flagship import describe, random_chunks, tokenizer_keys

from ggtool.formats.gguf_write import PendingTensor, write_gguf
from ggtool.formats.metadata import u32
from ggtool.formats.tensors import Q8_0, TQ2_0, TensorSpec, TensorType
from ggtool.weights.architecture import EMBEDDING


class _ScaledByRow(TensorType):
    """A row is one F32 scale, then its blocks."""

    def row_bytes(self, n_columns: int) -> int:
        return 4 + super().row_bytes(n_columns)


IQ2_BN = _ScaledByRow("IQ2_BN", 135, 64, 16)  # four two-bit codes a byte
_FILE_TYPE = 137
_TRIT_BYTES = np.array([byte for byte in range(256) if not byte & byte >> 1 & 0x55], np.uint8)  # no code is 3


def _random_rows(tensor: TensorSpec, rng: np.random.Generator) -> Iterator[bytes]:
    for rows in tensor.row_ranges():
        data = rng.choice(_TRIT_BYTES, (len(rows), tensor.row_bytes))
        data[:, :4] = np.array([math.sqrt(1.5 / tensor.n_columns)], "<f4").view(np.uint8)
        yield data.tobytes()


def twin_file(folder: Path, n_layers: int) -> Path:
    """It has no rotation. The embedding, which is only looked up, is Q8_0."""
    path = folder / f"synth-{n_layers}-IQ2_BN.gguf"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        (keys, specs), rng, tensors = describe("TQ2_0", n_layers, "trunk"), np.random.default_rng(27), []
        for spec in specs:
            if spec.type == TQ2_0:
                spec = replace(spec, type=Q8_0 if spec.name == EMBEDDING else IQ2_BN)
            chunks = partial(_random_rows if spec.type == IQ2_BN else random_chunks, spec, rng)
            tensors.append(PendingTensor(spec.name, spec.shape, spec.type, chunks))
        write_gguf(path, keys | tokenizer_keys() | {"general.file_type": u32(_FILE_TYPE)}, tensors)
    return path


def run(work: Work) -> Timing:
    """`-rtr 1` interleaves the rows at load, which is its fastest form. Its steps start at position 0."""
    command = [work.program, "-m", work.path, "-t", str(work.n_threads), "-rtr", "1", "-r", "1", "-o", "json"]
    keys = {0: "decode"} | {n: f"verify {n}" for n in work.widths} | {n: f"prefill {n}" for n in work.prompts}
    command += ["-p", ",".join(map(str, work.widths + work.prompts)), "-n", str(work.n_steps)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(f"{work.program} failed:\n{result.stderr[-2000:]}")
    return {keys[test["n_prompt"]]: test["avg_ns"] / 1e9 / (test["n_gen"] or 1) for test in json.loads(result.stdout)}
