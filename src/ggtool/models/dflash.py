"""DFlash and DFlash2: a whole block of drafts in one pass, over keys made from the trunk's residuals."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ggtool.backends import ops
from ggtool.backends.ops import Buffer
from ggtool.models import layers
from ggtool.models.batch import Span
from ggtool.models.chooser import Choice, Proposal, Rule
from ggtool.models.memory import Memory
from ggtool.models.recorder import Recorder
from ggtool.models.trunk import Trunk
from ggtool.models.weights import Weights
from ggtool.weights.architecture import EMBEDDING, OUTPUT
from ggtool.weights.dflash import DRAFT_TO_TARGET, SELECTOR_TABLES, DflashShape, read_target_ids

_UNREAD_RULE = Rule()  # for a row that follows the rule of its span's first


class Dflash:
    """The drafter's two programs: one adds context to its cache, and the other drafts a block for each slot.

    A block's own keys go into the cache too, where the context of later passes overwrites them.
    """

    def __init__(self, trunk: Trunk, weights: Weights, shape: DflashShape) -> None:
        self.shape, self._trunk = shape, trunk
        backend, capacity = weights.backend, trunk.recorder.capacity.for_drafter()
        self._context = Recorder(weights, capacity)
        windows = (min(filter(None, (own, capacity.draft_window)), default=0) for own in shape.windows)
        self.memory = Memory(backend, [layers.kv_cache(self._context, capacity, window) for window in windows])
        self._record_context(self._context)
        self._ingest = self._context.finish()

        n_drafts = min(capacity.max_outputs, capacity.n_slots * (shape.block_size - 1))
        self._block = r = Recorder(weights, replace(capacity, max_rows=n_drafts + capacity.n_slots))
        self._lasts = backend.buffer((r.capacity.max_rows,), np.int32)
        is_whole = shape.n_draft_vocab == shape.arch.n_vocab
        self.logits = trunk.chooser.logits if is_whole else backend.buffer((n_drafts, shape.n_draft_vocab))
        self._proposed = backend.buffer((n_drafts, shape.n_candidates), ops.PROPOSED)
        self._record_walk(r, self._record_logits(r, self._record_block(r)))
        self._predict = r.finish()

    def _record_context(self, r: Recorder) -> None:
        assert self._trunk.taps is not None
        (fused,) = r.project(self._trunk.taps.residuals, None, "", "fc")
        for layer, cache in enumerate(self.memory.caches):
            block = f"blk.{layer}."
            k, v = r.project(fused, r.weights.vector("enc.output_norm.weight"), block, "attn_k", "attn_v")
            layers.store_kv(r, block, cache, k, k, v)  # the context has no queries, so the keys stand in

    def _record_part(self, r: Recorder, x: Buffer, prefix: str, mix: Callable[..., Buffer], output: str) -> None:
        """Record x += output·mix(N(x)). DFlash2 has a convolution on each side."""
        if not self.shape.selector:
            return r.add_projection(x, output + ".weight", mix(x, r.weights.vector(prefix + "norm.weight")))
        normed = r.norm(x, prefix + "norm.weight", r.scratch("normed", r.arch.width))
        (extra,) = r.project(normed, None, prefix, "conv_proj")
        base, convolved = r.weights.vector(prefix + "conv_base"), r.scratch("convolved", r.arch.width)
        rows = (r.batch.n_rows, r.batch.slots)
        r.ops.append(ops.BlockConv(*rows, normed, base, extra, 0, convolved, accumulate=False))
        block, _, name = output.rpartition(".")
        (y,) = r.project(mix(convolved, None), None, block + ".", name)
        r.ops.append(ops.BlockConv(*rows, y, base, extra, 1, x, accumulate=True))

    def _record_block(self, r: Recorder) -> Buffer:
        """Record the layers, and return the residual after them."""
        owner = r.weights if EMBEDDING in r.weights.file.tensors else self._trunk.recorder.weights
        x, lasts = r.embed(owner.linear(EMBEDDING)), None if self.shape.is_causal else self._lasts
        for layer, cache in enumerate(self.memory.caches):
            block = f"blk.{layer}."
            attend = partial(layers.attend, r, block, cache, lasts=lasts)
            self._record_part(r, x, block + "attn_", attend, block + "attn_output")
            self._record_part(r, x, block + "ffn_", partial(layers.gated_units, r, block), block + "ffn_down")
        return x

    def _record_logits(self, r: Recorder, x: Buffer) -> ops.Selector | None:
        """Record the products of the rows that draft, and return the selector that they feed."""
        own, n_drafts, hidden = r.weights, r.batch.n_outputs, r.scratch("hidden", r.arch.width)
        linears = [own.linear(OUTPUT) if OUTPUT in own.file.tensors else self._trunk.recorder.weights.output()]
        outs, selector = [self.logits], None
        if self.shape.selector:
            linears.append(own.linear("selector_hidden.weight"))
            outs.append(r.scratch("selector_hidden", self.shape.selector.rank))
            selector = ops.Selector(outs[-1], *(own.linear(name).matrix for name in SELECTOR_TABLES))
        r.ops.append(ops.CopyRows(n_drafts, x, r.batch.output_rows, hidden, None))
        products = r.prepare(hidden, own.vector("output_norm.weight"), linears, n_drafts)
        r.ops.append(ops.MatMul(n_drafts, tuple(products), tuple(outs)))
        return selector

    def _record_walk(self, r: Recorder, selector: ops.Selector | None) -> None:
        backend, batch, shape, choose = r.backend, r.batch, self.shape, self._trunk.chooser.op
        listing = np.zeros(self.logits.shape[0], ops.CHOICE_SETTINGS)
        listing["n_top"] = shape.n_candidates
        top, vocabulary = backend.buffer(self._proposed.shape, ops.CANDIDATE), None
        if table := r.weights.file.tensors.get(DRAFT_TO_TARGET):
            read = partial(read_target_ids, table, shape.arch.n_vocab)
            vocabulary = backend.deferred(table.shape, np.uint32, "head", read)
        assert choose.first_choice is not None
        r.ops += [
            replace(choose, n_rows=batch.n_outputs, logits=self.logits, settings=backend.constant(listing), top=top),
            ops.Walk(
                batch.n_outputs, batch.n_spans, batch.spans, batch.tokens, top, vocabulary, selector,
                choose.settings, choose.adjustments, choose.choices, choose.first_choice, self._proposed,
            ),
        ]  # fmt: skip

    def ingest(self, spans: Sequence[Span]) -> None:
        """Add context from the rows that the trunk's last pass tapped, which `spans` place. It needs no tokens."""
        self._context.batch.load([Span(span.slot, span.position, [0] * len(span.tokens)) for span in spans])
        self._ingest()

    def block(self, slot: int, position: int, anchor: int, n_drafts: int) -> Span:
        """Return the span that drafts the tokens after an anchor. Each mask token predicts its own position."""
        return Span(slot, position, [anchor] + [self.shape.mask_token] * n_drafts, n_drafts)

    def _load(self, blocks: Sequence[Span], rules: Sequence[Rule]) -> list[Rule]:
        """Write where each row's attention ends, and return a rule for each row that drafts."""
        lasts: list[int] = []
        row_rules: list[Rule] = []
        for block, rule in zip(blocks, rules, strict=True):
            lasts += [block.position + block.n_outputs] * len(block.tokens)
            row_rules += [rule] + [_UNREAD_RULE] * (block.n_outputs - 1)
        self._block.backend.write(self._lasts, lasts)
        return row_rules

    def run(self, blocks: Sequence[Span], rules: Sequence[Rule]) -> list[Choice]:
        """Draft each block by its one rule, as `ops.Walk` describes. Log-probabilities are among the candidates."""
        return self._trunk.chooser.run(self._predict, self._block.batch, blocks, self._load(blocks, rules))

    def queue(self, blocks: Sequence[Span], rules: Sequence[Rule]) -> range:
        """Start what `run` does, and return stand-ins as `Chooser.queue` does."""
        return self._trunk.chooser.queue(self._predict, self._block.batch, blocks, self._load(blocks, rules))

    def proposals(self, n_drafts: int) -> list[Proposal]:
        """Return the distribution that each token of the last run was drawn from."""
        proposals: list[Proposal] = self._block.backend.read(self._proposed, n_drafts).tolist()
        return proposals
