"""Every back end that this machine can run, and a way to hold them to one another."""

import numpy as np

from ggtool import _native
from ggtool.backends.cpu.backend import CpuBackend
from ggtool.backends.reference.backend import ReferenceBackend
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.tensors import F32
from ggtool.models.batch import Capacity, Span
from ggtool.models.chooser import Rule
from ggtool.models.mtp import MtpHead
from ggtool.models.trunk import Trunk
from ggtool.models.weights import Weights

INSTRUCTION_SETS = _native.instruction_sets()
BACKENDS = ["reference", "cpu"]


def open_backend(name, n_threads=2):
    """`reference`, `cpu`, or the CPU held to one instruction set."""
    return ReferenceBackend() if name == "reference" else CpuBackend(n_threads, None if name == "cpu" else name)


def same_bits(a, b):
    return a.shape == b.shape and a.tobytes() == b.tobytes()


def on_every_kernel_set(compute):
    """Run compute(backend) for each instruction set and thread count, and return the one result that all give."""
    results = {name: compute(CpuBackend(1 + index, name)) for index, name in enumerate([*INSTRUCTION_SETS])}
    results["three threads"] = compute(CpuBackend(3))
    for name, result in results.items():
        assert same_bits(result, results["portable"]), f"{name} differs from portable"
    return results["portable"]


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def count(backend, n):
    return backend.constant(np.array([n], np.int32))


class Model:
    """A trunk, and its head if asked for, that give back logits for every row."""

    def __init__(self, path, backend, with_head=False, kv_type=F32, max_rows=320, n_slots=1, n_positions=512):
        self.backend = open_backend(backend) if isinstance(backend, str) else backend
        capacity = Capacity(n_positions, n_slots, max_rows, max_rows, 8, kv_type, kv_type)
        self.trunk = Trunk(Weights(read_gguf(path), self.backend), capacity)
        self.head = MtpHead(self.trunk) if with_head else None
        self.backend.load_weights()

    def run(self, part, spans):
        n_outputs = sum(span.n_outputs for span in spans)
        part.run(spans, [Rule()] * n_outputs)
        return self.backend.read(self.trunk.chooser.logits, n_outputs)

    def logits(self, tokens, position=0, part=None, **options):
        return self.run(part or self.trunk, [Span(0, position, [int(t) for t in tokens], len(tokens), **options)])

    def hidden(self, n_rows):
        return self.backend.read(self.trunk.chooser.hidden, n_rows)
