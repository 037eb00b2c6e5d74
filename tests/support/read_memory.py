"""The arguments of `read_memory.cl`, the kernel with which benchmarks measure a GPU's bandwidth."""

from dataclasses import dataclass

from ggtool.backends.gpu.arguments import OutWords, Structure, Words


@dataclass(frozen=True)
class ReadArguments(Structure):
    words: Words
    found: OutWords
