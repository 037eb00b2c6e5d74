"""Check a grafted file: is its trunk intact, and does its head predict that trunk?"""

from dataclasses import dataclass
from pathlib import Path

from ggtool.engine.loading import load_engine
from ggtool.engine.request import Done, Request
from ggtool.engine.settings import EngineSettings, Sampling
from ggtool.formats.gguf_read import Gguf, read_gguf
from ggtool.progress import byte_progress
from ggtool.rewrite.graft.bare_trunk import bare_trunk
from ggtool.weights.architecture import head_names

# Heads are reported to have 60 to 70% of first drafts accepted, and wrong ones a few percent.
LEAST_ACCEPTANCE = 0.25
_PROMPT = "The river turns north at the old mill, and the reason is simple. "
_N_TOKENS = 96


@dataclass(frozen=True)
class Verdict:
    trunk_sha256: str
    trunk_verified: bool  # false if the file has no record that applies to it
    n_drafted: int
    n_accepted: int

    @property
    def acceptance(self) -> float:
        return self.n_accepted / max(1, self.n_drafted)


def _count_drafts(model: Gguf, backend: str) -> tuple[int, int]:
    """One token a round, so that each is judged from the trunk's own state."""
    engine = load_engine(model, EngineSettings(backend=backend, n_ctx=512, spec_type="draft-mtp", max_draft=1))
    request = Request(
        engine.tokenizer.encode(_PROMPT, add_bos=True), Sampling(temperature=0, ignore_eos=True), _N_TOKENS
    )
    timings = next(event for event in engine.generate(request) if isinstance(event, Done)).timings
    return timings.n_drafted, timings.n_accepted


def verify(path: Path, backend: str = "auto") -> Verdict:
    """A trunk that differs from its record is an error."""
    model = read_gguf(path)
    if not head_names(model):
        raise model.metadata.error("it has no MTP head to verify")
    trunk = bare_trunk(model)
    with byte_progress("checking the trunk", trunk.data_bytes) as advance:
        sha256 = trunk.stream_data(lambda _: None, advance)
    return Verdict(sha256, trunk.recorded_sha256 is not None, *_count_drafts(model, backend))
