"""The forward pass of `qwen35`, `qwen3` and `llama`."""

from collections.abc import Sequence

from ggtool.backends.base import Program
from ggtool.models import layers
from ggtool.models.batch import Capacity, Span
from ggtool.models.chooser import Choice, Chooser, Rule
from ggtool.models.recorder import Recorder
from ggtool.models.weights import Weights
from ggtool.weights.architecture import EMBEDDING


class Trunk:
    """After a pass, `hidden` holds every row's state after the final norm."""

    def __init__(self, weights: Weights, capacity: Capacity) -> None:
        self.recorder = r = Recorder(weights, capacity)
        self.chooser = Chooser(r)
        x = r.embed(EMBEDDING)
        for layer, recurrent in enumerate(r.arch.recurrent):
            mixer = layers.delta_net if recurrent else layers.attention
            mixer(r, x, f"blk.{layer}.")
            layers.feed_forward(r, x, f"blk.{layer}.")
        self.hidden = r.norm(x, "output_norm.weight", r.scratch("hidden", r.arch.width))
        self.chooser.record(r, self.hidden, weights.output())
        self._program = r.finish()

    def run(self, spans: Sequence[Span], rules: Sequence[Rule]) -> list[Choice]:
        """One rule and one choice for each output row, in order."""
        return self.run_program(self._program, spans, rules)

    def run_program(self, program: Program, spans: Sequence[Span], rules: Sequence[Rule]) -> list[Choice]:
        """Run any program that was recorded over this trunk's batch and chooser."""
        if len(rules) != sum(span.n_outputs for span in spans):
            raise ValueError("each output row needs one rule")
        self.recorder.batch.load(spans)
        self.chooser.load(rules)
        program()
        return self.chooser.read(rules)
