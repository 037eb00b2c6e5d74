"""DFlash and DFlash2: the logits of a whole block of drafts in one pass, over keys made from the trunk's residuals."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ggtool.backends import ops
from ggtool.backends.ops import Buffer
from ggtool.models import layers
from ggtool.models.batch import Span
from ggtool.models.chooser import Choice, Rule
from ggtool.models.memory import Memory
from ggtool.models.recorder import Recorder
from ggtool.models.trunk import Trunk
from ggtool.models.weights import Weights
from ggtool.weights.architecture import EMBEDDING, OUTPUT
from ggtool.weights.dflash import DflashShape, Selector

Floats = NDArray[np.float32]


class SelectorTables:
    """The three factors of DFlash2's score for a token after another."""

    def __init__(self, r: Recorder, selector: Selector) -> None:
        self._backend = backend = r.backend
        self.hidden = backend.buffer((r.capacity.max_outputs, selector.rank))
        max_tokens = r.capacity.max_outputs * selector.n_candidates + r.capacity.n_slots
        self._count, self._tokens = backend.buffer((1,), np.int32), backend.buffer((max_tokens,), np.int32)
        self._rows = [backend.buffer((max_tokens, selector.rank)) for _ in range(2)]
        tables = (r.weights.linear(f"selector_{role}.weight").matrix for role in ("predecessor", "successor"))
        self._look_up = backend.compile(
            [ops.Embed(self._count, self._tokens, t, None, out) for t, out in zip(tables, self._rows, strict=True)]
        )

    def factors(self, tokens: Sequence[int], n_outputs: int) -> tuple[Floats, Floats, Floats]:
        """Each token as a predecessor and as a successor, and each output row of the last block pass."""
        self._backend.write(self._count, [len(tokens)])
        self._backend.write(self._tokens, tokens)
        self._look_up()
        predecessors, successors = (self._backend.read(rows, len(tokens)) for rows in self._rows)
        return predecessors, successors, self._backend.read(self.hidden, n_outputs)


class Dflash:
    """A block's own keys go into the cache too, where the context of later passes overwrites them."""

    def __init__(self, trunk: Trunk, weights: Weights, shape: DflashShape) -> None:
        self.shape, self._trunk = shape, trunk
        backend, capacity = weights.backend, trunk.recorder.capacity.for_drafter()
        self._context = Recorder(weights, capacity)
        windows = (min(filter(None, (own, capacity.draft_window)), default=0) for own in shape.windows)
        self.memory = Memory(backend, [layers.kv_cache(self._context, capacity, window) for window in windows])
        self._record_context(self._context)
        self._ingest = self._context.finish()

        self._block = r = Recorder(weights, replace(capacity, max_rows=capacity.max_outputs + capacity.n_slots))
        self._lasts = backend.buffer((r.capacity.max_rows,), np.int32)
        self.selector = SelectorTables(r, shape.selector) if shape.selector else None
        self._record_block(r)
        self._predict = r.finish()

    def _record_context(self, r: Recorder) -> None:
        assert self._trunk.taps is not None
        (fused,) = r.project(self._trunk.taps.residuals, None, "", "fc")
        for layer, cache in enumerate(self.memory.caches):
            block = f"blk.{layer}."
            k, v = r.project(fused, r.weights.vector("enc.output_norm.weight"), block, "attn_k", "attn_v")
            layers.store_kv(r, block, cache, k, k, v)  # the context has no queries, so the keys stand in

    def _record_part(self, r: Recorder, x: Buffer, prefix: str, mix: Callable[..., Buffer], output: str) -> None:
        """x += output·mix(N(x)), in DFlash2 with a convolution on each side."""
        if not self.selector:
            return r.add_projection(x, output + ".weight", mix(x, r.weights.vector(prefix + "norm.weight")))
        normed = r.norm(x, prefix + "norm.weight", r.scratch("normed", r.arch.width))
        (extra,) = r.project(normed, None, prefix, "conv_proj")
        base, convolved = r.weights.vector(prefix + "conv_base"), r.scratch("convolved", r.arch.width)
        rows = (r.batch.n_rows, r.batch.slots)
        r.ops.append(ops.BlockConv(*rows, normed, base, extra, 0, convolved, accumulate=False))
        block, _, name = output.rpartition(".")
        (y,) = r.project(mix(convolved, None), None, block + ".", name)
        r.ops.append(ops.BlockConv(*rows, y, base, extra, 1, x, accumulate=True))

    def _record_block(self, r: Recorder) -> None:
        own, borrowed = r.weights, self._trunk.recorder.weights
        x = r.embed((own if EMBEDDING in own.file.tensors else borrowed).linear(EMBEDDING))
        lasts = None if self.shape.is_causal else self._lasts
        for layer, cache in enumerate(self.memory.caches):
            block = f"blk.{layer}."
            attend = partial(layers.attend, r, block, cache, lasts=lasts)
            self._record_part(r, x, block + "attn_", attend, block + "attn_output")
            self._record_part(r, x, block + "ffn_", partial(layers.gated_units, r, block), block + "ffn_down")
        hidden = r.norm(x, "output_norm.weight", r.scratch("hidden", r.arch.width))
        output = own.linear(OUTPUT) if OUTPUT in own.file.tensors else borrowed.output()
        hidden = self._trunk.chooser.record(r, hidden, output)
        if self.selector:
            products = r.prepare(hidden, None, [own.linear("selector_hidden.weight")], r.batch.n_outputs)
            r.ops.append(ops.MatMul(r.batch.n_outputs, tuple(products), (self.selector.hidden,)))

    def ingest(self, spans: Sequence[Span]) -> None:
        """Add context from the rows that the trunk's last pass tapped, which `spans` place."""
        self._context.batch.load(spans)
        self._ingest()

    def run(self, spans: Sequence[Span], rules: Sequence[Rule]) -> list[Choice]:
        """Each span is an anchor and then mask tokens. A row predicts its own position."""
        self._block.backend.write(self._lasts, [span.positions[-1] for span in spans for _ in span.tokens])
        return self._trunk.chooser.run(self._predict, self._block.batch, spans, rules)
