"""Rewrite tensors in other types, a few rows at a time and on every core."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from ggtool import system
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_write import PendingTensor, Writable
from ggtool.formats.tensors import I64, TERNARY_TYPES, TRIT_TYPES, StoredTensor, TensorSpec, TensorType
from ggtool.rewrite.source import SourceTensor, unchanged
from ggtool.rewrite.type_choice import head_type
from ggtool.weights import codecs
from ggtool.weights.codecs import Floats, Loss

_PIECE_WEIGHTS = 1 << 19  # as floats, a piece stays in a core's share of the cache
Piece = tuple[bytes, Loss]


@dataclass(frozen=True)
class Rewrite:
    """One tensor of the output."""

    source: SourceTensor
    type: TensorType
    importance: Floats | None = None

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.source.name, self.source.shape, self.type)

    @property
    def copied(self) -> StoredTensor | None:
        """The tensor, if its stored bytes are the output's. A legacy type gets its current id."""
        stored = self.source.stored
        return replace(stored, type=self.type) if stored and stored.type == self.type else None

    def pieces(self) -> list[range]:
        return list(self.source.row_ranges(_PIECE_WEIGHTS))


def _in_order(jobs: Iterable[Callable[[], Piece]]) -> Iterator[Piece]:
    """Run the jobs on every core and yield their results in order, with only a few computed ahead."""
    n_threads = system.physical_cores()
    with ThreadPoolExecutor(n_threads) as pool:
        ahead: deque[Future[Piece]] = deque()
        for job in jobs:
            ahead.append(pool.submit(job))
            if len(ahead) > 4 * n_threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


class Encoder:
    """Encodes tensors in their new types. `losses` gets each one's rounding error as it is written."""

    def __init__(self, origin: str, lossy: bool = False) -> None:
        self._origin, self._lossy = origin, lossy
        self.losses: defaultdict[str, Loss] = defaultdict(Loss)

    def tensors(self, rewrites: Sequence[Rewrite]) -> list[Writable]:
        """Return the tensors to write. Read each once and in order, because the work runs ahead into the next."""
        stream = _in_order(
            partial(self._encode, rewrite, rows)
            for rewrite in rewrites
            if not rewrite.copied
            for rows in rewrite.pieces()
        )

        def chunks(rewrite: Rewrite) -> Iterator[bytes]:
            for data, loss in islice(stream, len(rewrite.pieces())):
                self.losses[rewrite.source.name] += loss
                yield data

        return [
            rewrite.copied
            or PendingTensor(rewrite.source.name, rewrite.source.shape, rewrite.type, partial(chunks, rewrite))
            for rewrite in rewrites
        ]

    def _refusal(self, tensor: SourceTensor, problem: object) -> GgtoolError:
        return GgtoolError(f"{self._origin}: tensor {tensor.name} {problem}")

    def _repack(self, tensor: SourceTensor, data: bytes, kind: TensorType) -> bytes:
        """Convert between ternary types directly. Going through floats would lose the scale of an all-zero block."""
        from ggtool.weights import ternary

        try:
            return ternary.pack(ternary.unpack(data, tensor.type), kind)
        except ternary.NotRepresentableError as error:
            raise self._refusal(tensor, f"cannot become {kind.name} without loss: {error}") from None

    def _encode(self, rewrite: Rewrite, rows: range) -> Piece:
        tensor, kind = rewrite.source, rewrite.type
        if tensor.stored and tensor.type in TRIT_TYPES and kind in TERNARY_TYPES:
            return self._repack(tensor, tensor.stored.read_rows(rows), kind), Loss()
        values = tensor.read(rows)
        if kind == I64:  # token ids, which floats hold exactly
            return values.astype(np.int64).tobytes(), Loss()
        try:
            data, loss = codecs.encode_with_loss(values, kind, rewrite.importance)
        except OverflowError as error:
            raise self._refusal(tensor, error) from None
        if kind in TERNARY_TYPES and loss.error_energy and not self._lossy:
            zeroed = np.mean((codecs.decode(data, kind) == 0) & (values.ravel() != 0))
            raise self._refusal(
                tensor,
                f"is not ternary: {kind.name} gives a relative error of {loss.relative_error:.3g}, with {zeroed:.0%} "
                "of weights zeroed; choose Q8_0 or Q4_K_M, or pass --lossy to accept that",
            )
        return data, loss


def retyped(tensor: Writable, type_name: str) -> Writable:
    """Return an MTP head's tensor in the dense type or mix `type_name`, or in the nearest type that fits its rows."""
    if not isinstance(tensor, StoredTensor):  # a norm, which is never quantized
        return tensor
    rewrite, encoder = Rewrite(unchanged(tensor), head_type(tensor, type_name)), Encoder(str(tensor.path))
    return rewrite.copied or PendingTensor(
        tensor.name, tensor.shape, rewrite.type, lambda: encoder.tensors([rewrite])[0].chunks()
    )
