"""The MTP head: row p takes token p and the hidden state of p - 1, and predicts token p + 1."""

from collections.abc import Sequence

import numpy as np

from ggtool.backends import ops
from ggtool.models import layers
from ggtool.models.batch import Span
from ggtool.models.chooser import Choice, Rule
from ggtool.models.trunk import Trunk
from ggtool.weights.architecture import EMBEDDING


class MtpHead:
    """Shares the trunk's scratch, and has a KV cache of its own.

    Each slot has a ring of recent hidden states, by position. The trunk's go in through `remember`.
    An output row of the head puts its own there, which is what the next draft in a chain reads.
    """

    def __init__(self, trunk: Trunk) -> None:
        self._trunk = trunk
        r = trunk.recorder
        w, batch, capacity, width = r.weights, r.batch, r.capacity, r.arch.width
        block = r.arch.head_prefix
        self._backend = r.backend
        # A whole batch, the rows before it that still await their catch-up, and the state those start from.
        self._ring_size = capacity.max_rows + capacity.max_logged + 1
        ring = r.backend.buffer((capacity.n_slots * self._ring_size, width))
        self._sources, self._targets = (r.backend.buffer((capacity.max_rows,), np.int32) for _ in range(2))

        r.ops.append(ops.CopyRows(batch.n_rows, trunk.hidden, None, ring, self._targets))
        self._remember = r.finish()

        previous, joined = r.scratch("hidden", width), r.scratch("joined", 2 * width)
        r.ops.append(ops.CopyRows(batch.n_rows, ring, self._sources, previous, None))
        r.norm(
            r.embed(w.first_of(block + "nextn.embed_tokens.weight", EMBEDDING)), block + "nextn.enorm.weight", joined
        )
        r.norm(previous, block + "nextn.hnorm.weight", joined, column=width)
        (x,) = r.project(joined, None, block, "nextn.eh_proj")
        layers.attention(r, x, block, capacity.draft_window)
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

    def remember(self, spans: Sequence[Span]) -> None:
        """Keep the hidden states of the trunk pass over `spans`. No other pass may come between."""
        self._backend.write(self._targets, [self._ring_row(span.slot, p) for span in spans for p in span.positions])
        self._remember()

    def run(self, spans: Sequence[Span], rules: Sequence[Rule]) -> list[Choice]:
        sources = [self._ring_row(span.slot, p - 1) for span in spans for p in span.positions]
        targets = [
            self._ring_row(span.slot, p) for span in spans for p in span.positions[len(span.tokens) - span.n_outputs :]
        ]
        self._backend.write(self._sources, sources)
        self._backend.write(self._targets, targets)
        return self._trunk.run_program(self._predict if rules else self._ingest, spans, rules)
