"""Rewrite a model's matrices in another type, a few rows at a time."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from ggtool.errors import GgtoolError
from ggtool.formats import hub
from ggtool.formats.gguf_read import read_gguf
from ggtool.formats.gguf_write import PendingTensor, Writable, write_gguf
from ggtool.formats.metadata import u32
from ggtool.formats.sniff import is_safetensors
from ggtool.formats.tensors import F16, F32, FLOAT_TYPES, RUNNABLE_TYPES, TERNARY_TYPES, TensorType
from ggtool.weights import codecs, ternary
from ggtool.weights.architecture import block_index, check_model, count_trunk_layers, head_names
from ggtool.weights.convert import folder_source
from ggtool.weights.rotation import read_rotation
from ggtool.weights.source import Source, SourceTensor, gguf_source

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Quantized:
    output: str
    bytes: int
    tensor_types: dict[str, int]
    ternary_error: float | None  # relative RMS error of the dense tensors that were made ternary


@dataclass
class _Loss:
    """What rounding to trits has cost so far."""

    error_energy: float = 0.0
    energy: float = 0.0
    n_zeroed: int = 0
    n_weights: int = 0

    def add(self, values: codecs.Floats, rounded: codecs.Floats) -> None:
        self.error_energy += float(np.square(values - rounded, dtype=np.float64).sum())
        self.energy += float(np.square(values, dtype=np.float64).sum())
        self.n_zeroed += int(np.count_nonzero((rounded == 0) & (values != 0)))
        self.n_weights += values.size

    @property
    def relative_error(self) -> float:
        return float(np.sqrt(self.error_energy / self.energy)) if self.energy else 0.0

    def __str__(self) -> str:
        zeroed = self.n_zeroed / self.n_weights
        return f"a relative error of {self.relative_error:.3g}, with {zeroed:.0%} of weights zeroed"


@dataclass
class _Encoder:
    origin: str
    lossy: bool
    loss: _Loss = field(default_factory=_Loss)

    def chunks(self, tensor: SourceTensor, kind: TensorType) -> Iterator[bytes]:
        try:
            for rows in tensor.row_ranges():
                yield self._encode(tensor, rows, kind)
        except (ternary.NotRepresentableError, OverflowError) as error:
            raise GgtoolError(
                f"{self.origin}: tensor {tensor.name} cannot become {kind.name} without loss: {error}"
            ) from None

    def _encode(self, tensor: SourceTensor, rows: range, kind: TensorType) -> bytes:
        if tensor.stored and tensor.type in TERNARY_TYPES and kind in TERNARY_TYPES:
            # Not through floats, which would lose the scale of an all-zero block.
            return ternary.pack(ternary.unpack(tensor.stored.read_rows(rows), tensor.type), kind)
        values = tensor.read(rows).ravel()
        if not np.isfinite(values).all():
            raise GgtoolError(f"{self.origin}: tensor {tensor.name} holds NaN or infinity")
        data = codecs.encode(values, kind)
        if kind in TERNARY_TYPES:
            rounded = codecs.decode(data, kind)
            if not self.lossy and not np.array_equal(values, rounded):
                loss = _Loss()
                loss.add(values, rounded)
                raise GgtoolError(
                    f"{self.origin}: tensor {tensor.name} is not ternary: {kind.name} gives {loss}; "
                    "choose Q8_0 or Q4_0, or pass --lossy to accept that"
                )
            self.loss.add(values, rounded)
        return data


def open_source(source: str) -> Source:
    path = hub.local_path(source)
    if is_safetensors(path):
        if not path.is_dir():
            raise GgtoolError(f"{path}: name the folder instead, so that its config.json and tokenizer are read too")
        return folder_source(path, Path(source if source.startswith(hub.PREFIX) else path.resolve()).name)
    model = read_gguf(path)
    in_head = head_names(model)
    if not in_head or any(block_index(name) == 0 for name in model.tensors):  # else it is a head alone
        check_model(model)
        read_rotation(model)
    return gguf_source(model)


def _choose_types(source: Source, target: TensorType) -> list[TensorType]:
    """The type of each tensor in the output."""
    n_layers = count_trunk_layers(source.metadata)
    is_repack = target in TERNARY_TYPES and any(tensor.type in TERNARY_TYPES for tensor in source.tensors)
    misfits = []

    def choose(tensor: SourceTensor) -> TensorType:
        if len(tensor.shape) < 2 or "ssm_conv1d" in tensor.name:
            return tensor.type
        if target in FLOAT_TYPES:
            return target
        if is_repack and tensor.type not in TERNARY_TYPES:
            return tensor.type
        # The DeltaNet gates are tiny and steer a whole head. An MTP head is dense even on a ternary trunk.
        is_gate = tensor.name.endswith(("ssm_alpha.weight", "ssm_beta.weight"))
        is_dense_head = target in TERNARY_TYPES and block_index(tensor.name) >= n_layers
        if (is_gate or is_dense_head) and not is_repack:
            return tensor.type
        if tensor.n_columns % target.block_weights == 0:
            return target
        if is_repack:
            raise source.metadata.error(
                f"tensor {tensor.name} has rows of {tensor.n_columns}; "
                f"{target.name} needs a multiple of {target.block_weights}"
            )
        misfits.append(tensor.name)
        return F16 if tensor.type == F32 else tensor.type

    kinds = list(map(choose, source.tensors))
    if target not in kinds:
        raise source.metadata.error(
            f"no matrix can become {target.name}, whose rows are multiples of {target.block_weights}"
        )
    if misfits:
        log.warning(
            "%d tensors, such as %s, are not %s: their rows are no multiple of %d",
            *(len(misfits), misfits[0], target.name, target.block_weights),
        )
    return kinds


def quantize(source_name: str, type_name: str, output: Path, lossy: bool = False) -> Quantized:
    target = next(kind for kind in RUNNABLE_TYPES if kind.name == type_name)
    source = open_source(source_name)
    encoder = _Encoder(source.metadata.origin, lossy)
    tensors: list[Writable] = [
        tensor.stored
        if tensor.stored and kind == tensor.type
        else PendingTensor(tensor.name, tensor.shape, kind, partial(encoder.chunks, tensor, kind))
        for tensor, kind in zip(source.tensors, _choose_types(source, target), strict=True)
    ]
    values = source.metadata.values | {"general.file_type": u32(codecs.FILE_TYPES[type_name])}
    if target not in (*FLOAT_TYPES, *TERNARY_TYPES):
        values.setdefault("general.quantization_version", u32(2))
    n_bytes = write_gguf(output, values, tensors, source.paths, source.gguf_version)
    if encoder.loss.error_energy:
        log.warning("the weights were not ternary: %s gave %s", type_name, encoder.loss)
    return Quantized(
        str(output),
        n_bytes,
        dict(Counter(tensor.type.name for tensor in tensors)),
        encoder.loss.relative_error if encoder.loss.n_weights else None,
    )
