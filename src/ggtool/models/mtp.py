"""The MTP head: row p takes token p and the hidden state of p - 1, and predicts token p + 1."""

from collections.abc import Sequence

import numpy as np

from ggtool.backends import ops
from ggtool.backends.extents import Extent
from ggtool.models import layers
from ggtool.models.batch import Span
from ggtool.models.chooser import Choice, Rule
from ggtool.models.memory import Memory
from ggtool.models.trunk import Trunk
from ggtool.weights.architecture import EMBEDDING


class MtpHead:
    """The MTP draft head. It shares the trunk's scratch, and has a KV cache of its own.

    Each slot has a ring of recent hidden states, by position. The trunk's go in through `remember`.
    An output row of the head puts its own there, which is what the next draft in a chain reads.
    """

    def __init__(self, trunk: Trunk) -> None:
        self._trunk = trunk
        r = trunk.recorder
        w, batch, capacity, width = r.weights, r.batch, r.capacity, r.arch.width
        block = r.arch.head_prefix
        self._backend = r.backend
        self.memory = Memory(r.backend, [layers.kv_cache(r, capacity.for_drafter(), capacity.draft_window)])
        self.max_lag = capacity.max_logged  # rows that may await their catch-up after a trunk pass
        # Those and the state that they start from, the drafts that were then accepted, and a whole batch.
        self._ring_size = self.max_lag + 1 + capacity.max_logged + capacity.max_rows
        self._ring = ring = r.backend.buffer((capacity.n_slots * self._ring_size, width))
        self._sources, self._targets = (r.backend.buffer((capacity.max_rows,), np.int32) for _ in range(2))
        self._n_remembered = r.backend.buffer((1,), np.int32)

        r.ops.append(ops.CopyRows(self._n_remembered, trunk.hidden, self._sources, ring, self._targets))
        self._remember = r.finish()

        previous, joined = r.scratch("hidden", width), r.scratch("joined", 2 * width)
        r.ops.append(ops.CopyRows(batch.n_rows, ring, self._sources, previous, None))
        embedded = r.embed(w.linear(w.first_of(block + "nextn.embed_tokens.weight", EMBEDDING)), trunk.chooser.choices)
        r.norm(embedded, block + "nextn.enorm.weight", joined)
        r.norm(previous, block + "nextn.hnorm.weight", joined, column=width)
        x, (projection,) = embedded, r.prepare(joined, None, [w.linear(block + "nextn.eh_proj.weight")], batch.n_rows)
        r.ops.append(ops.MatMul(batch.n_rows, (projection,), (x,)))  # the embedding has been read, so x takes its place
        layers.attention(r, x, block, self.memory.caches[0])
        # With one layer, a row that predicts nothing is finished once it is in the cache.
        n_ops_to_store = 1 + next(index for index, op in enumerate(r.ops) if isinstance(op, ops.StoreKv))
        self._ingest = r.backend.compile(r.ops[:n_ops_to_store])
        layers.feed_forward(r, x, block)
        hidden = r.norm(x, w.first_of(block + "nextn.shared_head_norm.weight", "output_norm.weight"), previous)
        trunk.chooser.record(r, hidden, w.output(block + "nextn.shared_head_head.weight"))
        r.ops.append(ops.CopyRows(batch.n_outputs, trunk.chooser.hidden, None, ring, self._targets))
        self._predict = r.finish()

    def _ring_row(self, slot: int, position: int) -> int:
        return slot * self._ring_size + position % self._ring_size if position >= 0 else -1

    def state_before(self, slot: int, position: int) -> Extent:
        """Return where the hidden state lies that the row at `position` will read."""
        return self._backend.row_extent(self._ring, self._ring_row(slot, max(0, position - 1)))

    def remember(self, rows: Sequence[int], spans: Sequence[Span]) -> None:
        """Keep the hidden states of those rows of the trunk's pass, which `spans` place. No pass may come between."""
        self._backend.write(self._n_remembered, [len(rows)])
        self._backend.write(self._sources, rows)
        self._backend.write(self._targets, [self._ring_row(span.slot, p) for span in spans for p in span.positions])
        self._remember()

    def _load_rings(self, spans: Sequence[Span]) -> None:
        sources: list[int] = []
        targets: list[int] = []
        for span in spans:
            rows = [self._ring_row(span.slot, p) for p in range(span.position - 1, span.position + len(span.tokens))]
            sources += rows[:-1]
            targets += rows[len(rows) - span.n_outputs :]
        self._backend.write(self._sources, sources)
        self._backend.write(self._targets, targets)

    def run(self, spans: Sequence[Span], rules: Sequence[Rule]) -> list[Choice]:
        self._load_rings(spans)
        return self._trunk.chooser.run(
            self._predict if rules else self._ingest, self._trunk.recorder.batch, spans, rules
        )

    def queue(self, spans: Sequence[Span], rules: Sequence[Rule]) -> range:
        """Start a draft pass without waiting, and return stand-ins as `Chooser.queue` does."""
        self._load_rings(spans)
        return self._trunk.chooser.queue(self._predict, self._trunk.recorder.batch, spans, rules)
