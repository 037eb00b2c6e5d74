"""A model as `quantize` sees it: GGUF metadata, and tensors that can be read by rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ggtool.formats.gguf_read import Gguf
from ggtool.formats.metadata import Metadata
from ggtool.formats.tensors import StoredTensor, TensorSpec
from ggtool.weights.codecs import Floats, read_floats


@dataclass(frozen=True)
class SourceTensor(TensorSpec):
    read: Callable[[range], Floats]  # [rows, columns], which the caller may overwrite
    stored: StoredTensor | None  # set if the bytes on disk are exactly this tensor
    source_bytes: int  # what it takes in the source's files


@dataclass(frozen=True)
class Source:
    metadata: Metadata
    tensors: list[SourceTensor]
    paths: tuple[Path, ...]
    gguf_version: int = 3


def unchanged(tensor: StoredTensor) -> SourceTensor:
    return SourceTensor(tensor.name, tensor.shape, tensor.type, partial(read_floats, tensor), tensor, tensor.n_bytes)


def gguf_source(model: Gguf) -> Source:
    return Source(model.metadata, list(map(unchanged, model.tensors.values())), model.paths, model.version)
