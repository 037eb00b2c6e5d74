"""The inputs of a pass: which tokens, of which sequences, at which positions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ggtool.backends import ops
from ggtool.backends.base import Backend
from ggtool.backends.ops import SPAN, Buffer
from ggtool.formats.tensors import F16, TensorType
from ggtool.models.image_rows import FIRST_IMAGE_ID, PlacedImage, rope_places


@dataclass(frozen=True)
class Capacity:
    """The limits that a model's buffers are sized for."""

    n_positions: int  # in each slot
    n_slots: int = 1
    max_rows: int = 128
    max_outputs: int = 1  # rows with logits, in one pass
    max_logged: int = 0  # uncommitted rows, in each slot
    key_type: TensorType = F16
    value_type: TensorType = F16
    vram_cells: int | None = None  # each slot's share of `kv_vram_cells`, the fast tier; None is all
    may_share_range: bool = True  # see `KvShape`
    draft_window: int = 0  # positions that a drafter attends to; 0 is all
    draft_key_type: TensorType | None = None  # None is the trunk's
    draft_value_type: TensorType | None = None
    reads_images: bool = False

    def for_drafter(self) -> "Capacity":
        key_type, value_type = self.draft_key_type or self.key_type, self.draft_value_type or self.value_type
        return replace(self, key_type=key_type, value_type=value_type, reads_images=False)


@dataclass(slots=True)
class Span:
    """Consecutive tokens of the sequence in `slot`. Position 0 starts a new sequence.

    A negative token stands for one that `Chooser.queue` has yet to report. A model that reads no images takes
    their rows for token 0.
    """

    slot: int
    position: int
    tokens: Sequence[int]
    n_outputs: int = 0  # this many of its last rows get logits
    n_kept: int = 0  # how many of the slot's tentative rows were accepted. `position` follows them
    n_tentative: int = 0  # this many of its last rows can be undone by the next span
    images: Sequence[PlacedImage] = ()  # of the whole sequence
    origin: int = 0  # the index in the whole sequence of the span's position 0

    @property
    def positions(self) -> range:
        return range(self.position, self.position + len(self.tokens))


class ImageInputs:
    """The further input buffers of a model that reads images."""

    def __init__(self, backend: Backend, max_rows: int, width: int) -> None:
        self._backend = backend
        self.places = backend.buffer((max_rows, ops.N_AXES), np.int32)
        self._count, self._targets = backend.buffer((1,), np.int32), backend.buffer((max_rows,), np.int32)
        self._rows = backend.buffer((max_rows, width))

    def copy_into(self, embedded: Buffer) -> ops.CopyRows:
        return ops.CopyRows(self._count, self._rows, None, embedded, self._targets)

    def load(self, spans: Sequence[Span]) -> None:
        places, rows, targets, first_row = [], [], list[int](), 0
        for span in spans:
            start, stop = span.origin + span.position, span.origin + span.positions.stop
            places.append(rope_places(span.images, range(start, stop)) - span.origin)
            for image in span.images:
                if shared := range(max(start, image.start), min(stop, image.stop)):
                    assert image.rows is not None, "an image is read before it is encoded"
                    rows.append(image.rows[shared.start - image.start : shared.stop - image.start])
                    targets += range(first_row + shared.start - start, first_row + shared.stop - start)
            first_row += len(span.tokens)
        self._backend.write(self.places, np.concatenate(places))
        self._backend.write(self._count, [len(targets)])
        if rows:
            self._backend.write(self._targets, targets)
            self._backend.write(self._rows, np.concatenate(rows))


class Batch:
    """The input buffers of a step program."""

    def __init__(self, backend: Backend, capacity: Capacity, n_vocab: int, width: int) -> None:
        self._backend, self._capacity, self._n_vocab = backend, capacity, n_vocab
        self.n_rows, self.n_spans, self.n_outputs = (backend.buffer((1,), np.int32) for _ in range(3))
        self.tokens, self.positions, self.slots = (backend.buffer((capacity.max_rows,), np.int32) for _ in range(3))
        self.output_rows = backend.buffer((capacity.max_outputs,), np.int32)
        self.spans = backend.buffer((capacity.n_slots,), SPAN)
        self.images = ImageInputs(backend, capacity.max_rows, width) if capacity.reads_images else None

    def _check(self, span: Span, queued: range) -> None:
        """Refuse a span that does not fit, since kernels make addresses from its values."""
        capacity, n_rows = self._capacity, len(span.tokens)
        if not (
            0 <= span.slot < capacity.n_slots
            and 0 <= span.position < span.position + n_rows <= capacity.n_positions
            and max(span.tokens) < self._n_vocab
            and (min(span.tokens) >= 0 or all(token >= 0 or token in queued for token in span.tokens))
            and 0 <= span.n_outputs <= n_rows
            and 0 <= span.n_kept <= min(span.position, capacity.max_logged)
            and 0 <= span.n_tentative <= min(n_rows + span.n_kept, capacity.max_logged)
        ):
            raise ValueError(f"{span} does not fit {capacity}")

    def select_outputs(self, rows: Sequence[int]) -> None:
        """Name the rows that get logits."""
        self._backend.write(self.output_rows, rows)
        self._backend.write(self.n_outputs, [len(rows)])

    def load(self, spans: Sequence[Span], queued: range = range(0)) -> None:
        """Write the spans into the buffers. `queued` are the negative tokens that stand for something now."""
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        output_rows: list[int] = []
        records = []
        for span in spans:
            if max(span.tokens, default=0) >= FIRST_IMAGE_ID:
                span = replace(span, tokens=[token * (token < FIRST_IMAGE_ID) for token in span.tokens])
            self._check(span, queued)
            n_rows = len(span.tokens)
            records.append((span.slot, len(tokens), n_rows, span.n_kept, span.n_kept + n_rows - span.n_tentative))
            tokens += span.tokens
            positions += span.positions
            slots += [span.slot] * n_rows
            output_rows += range(len(tokens) - span.n_outputs, len(tokens))
        if len(spans) > 1 and len(set(slots)) != len(spans):
            raise ValueError("a batch holds one span for each slot")
        write = self._backend.write
        write(self.tokens, tokens)
        write(self.positions, positions)
        write(self.slots, slots)
        write(self.spans, records)
        write(self.n_rows, [len(tokens)])
        write(self.n_spans, [len(spans)])
        self.select_outputs(output_rows)
        if self.images:
            self.images.load(spans)
