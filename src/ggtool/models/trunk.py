"""The forward pass of `qwen35`, `qwen3` and `llama`."""

from collections.abc import Sequence

import numpy as np

from ggtool.backends import ops
from ggtool.backends.ops import Buffer
from ggtool.models import layers
from ggtool.models.batch import Capacity, Span
from ggtool.models.chooser import Choice, Chooser, Rule, check_rules
from ggtool.models.memory import Memory
from ggtool.models.recorder import Recorder
from ggtool.models.weights import Weights
from ggtool.weights.architecture import EMBEDDING


class Taps:
    """The residuals that enter some layers, side by side, for the rows that were selected before the pass."""

    def __init__(self, r: Recorder, tapped_layers: Sequence[int]) -> None:
        self._backend, self._layers = r.backend, tapped_layers
        self._count, self._rows = r.backend.buffer((1,), np.int32), r.backend.buffer((r.capacity.max_rows,), np.int32)
        self.residuals = r.scratch("taps", len(tapped_layers) * r.arch.width)

    def record(self, r: Recorder, x: Buffer, layer: int) -> None:
        columns = (index * r.arch.width for index, tapped in enumerate(self._layers) if tapped == layer)
        r.ops += [ops.CopyRows(self._count, x, self._rows, self.residuals, None, column) for column in columns]

    def select(self, rows: Sequence[int]) -> None:
        self._backend.write(self._count, [len(rows)])
        self._backend.write(self._rows, rows)


class Trunk:
    """The model itself, without a drafter. After a pass, `hidden` holds every row's state after the final norm."""

    def __init__(
        self,
        weights: Weights,
        capacity: Capacity,
        tapped_layers: Sequence[int] = (),
        drafts_for: "Trunk | None" = None,
    ) -> None:
        self.recorder = r = Recorder(weights, capacity)
        self.chooser: Chooser = drafts_for.chooser if drafts_for else Chooser(r)
        self.memory = Memory(r.backend)
        self.taps = Taps(r, tapped_layers) if tapped_layers else None
        x = r.embed(weights.linear(EMBEDDING), self.chooser.choices)
        for layer, recurrent in enumerate(r.arch.recurrent):
            if self.taps:
                self.taps.record(r, x, layer)
            if recurrent:
                self.memory.states.append(layers.delta_net(r, x, f"blk.{layer}."))
            else:
                self._record_attention(x, f"blk.{layer}.", is_drafter=drafts_for is not None)
            layers.feed_forward(r, x, f"blk.{layer}.")
        if self.taps:
            self.taps.record(r, x, r.arch.n_layers)
        self.hidden = r.norm(x, "output_norm.weight", r.scratch("hidden", r.arch.width))
        n_ops_to_hidden = len(r.ops)
        self.chooser.record_logits(r, self.hidden, weights.output())
        logit_ops = r.ops[n_ops_to_hidden:]
        self._program = r.finish()
        self.chooser.compile()
        self._logits_only = None if drafts_for else r.backend.compile(logit_ops)

    def _record_attention(self, x: Buffer, block: str, is_drafter: bool) -> None:
        """Record a layer with a new cache. A drafter's rounding cannot change the text, so it gets no recent ring."""
        r = self.recorder
        self.memory.caches.append(cache := layers.kv_cache(r, r.capacity, r.capacity.draft_window if is_drafter else 0))
        if recent := None if is_drafter else layers.recent_ring(r, cache):
            self.memory.recent_rings.append(recent)
        layers.attention(r, x, block, cache, recent)

    def start(self, spans: Sequence[Span]) -> None:
        """Start a pass that ends with the logits. `chooser.choose` must follow."""
        self.chooser.start_trunk(self._program, self.recorder.batch, spans)

    def run(self, spans: Sequence[Span], rules: Sequence[Rule]) -> list[Choice]:
        """Run a whole pass, with one rule and one choice for each output row, in order."""
        check_rules(spans, rules)
        self.start(spans)
        return self.chooser.choose(rules)()

    def choose_from_rows(self, rows: Sequence[int], rules: Sequence[Rule]) -> list[Choice]:
        """Make logits for any rows of the last pass, and choose from them. No drafter may have run since that pass."""
        assert self._logits_only is not None
        self.recorder.batch.select_outputs(rows)
        self._logits_only()
        return self.chooser.choose(rules)()
