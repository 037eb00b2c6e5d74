"""The checks of `--full`, which read long texts: a deep one to compare with the CPU, and a fact to recall."""

import logging
import random
from collections.abc import Iterator
from itertools import cycle, islice

from ggtool.engine.engine import Engine
from ggtool.engine.request import Request
from ggtool.engine.settings import Sampling
from ggtool.measure.doctor.exactness import run_together
from ggtool.measure.doctor.language import Scored
from ggtool.measure.doctor.pace import Pace
from ggtool.measure.doctor.verdict import REPORT_IT, Verdict, judged
from ggtool.measure.profile import time_pass
from ggtool.models.batch import Span
from ggtool.models.chooser import Rule
from ggtool.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

DEEP_POSITIONS = 8192
_N_DEEP_ROWS = 48
_CUE, _SECRET = "The secret number of the north gate is", "73914"
_N_REPLY = 16
_RECALL_STEPS = 120  # ten minutes, at the speed of a short prompt


def _filler(tokenizer: Tokenizer, n_tokens: int) -> list[int]:
    """Return sentences that have no digit, and too many forms for a model to be sure of the next."""
    rng = random.Random(0)
    choices = (
        ("The baker", "A sailor", "Her uncle", "The teacher", "One farmer", "The child", "A doctor", "The painter"),
        ("carried", "found", "sold", "repaired", "borrowed", "painted", "lost", "counted"),
        ("the baskets", "some chairs", "the old boats", "several lamps", "the maps", "some ropes", "the clocks"),
        ("at dawn", "near the river", "in the rain", "after dinner", "behind the mill", "at the market"),
    )
    text = "".join(f" {' '.join(map(rng.choice, choices))}." for _ in range(500))
    return list(islice(cycle(tokenizer.encode(text)), n_tokens))


def score_deep_text(engine: Engine, passage: list[int]) -> Scored:
    """Score a passage that comes both first and last, so that its predictions depend on the farthest positions."""
    n_tokens, passage = min(DEEP_POSITIONS, engine.capacity.n_positions), passage[: _N_DEEP_ROWS + 1]
    log.info("reading %s tokens, to compare with the CPU", f"{n_tokens:,}")
    tokens = [*passage, *_filler(engine.tokenizer, n_tokens - 2 * len(passage)), *passage]
    return Scored.of(engine, tokens, len(passage) - 1)


def _time_at(engine: Engine, position: int, prefill_rate: float) -> Verdict:
    engine.backend.reserve_disk(0, position + 1)
    timed = time_pass(engine.backend, lambda: engine.trunk.run([Span(0, position, [0], 1)], [Rule()]), 3)
    kernels = ", ".join(f"{name} {op.ms:.2f}" for name, op in timed.ops.items())
    speeds = f"prefill up to there {prefill_rate:.1f} tok/s, plain {1000 / timed.ms:.1f} tok/s"
    figures = {"prefill_tokens_per_second": prefill_rate, "plain_tokens_per_second": 1000 / timed.ms}
    figures |= {"position": position} | {f"{name}_ms": op.ms for name, op in timed.ops.items()}
    return Verdict("Deep speed", "noted", f"at position {position:,}: {speeds}; ms by kernel: {kernels}", figures)


def check_recall(engine: Engine, pace: Pace, is_bonsai: bool) -> Iterator[Verdict]:
    """State a fact at the start of the window, and ask for it at the end. Then time a pass, which garbles slot 0."""
    tokenizer, window = engine.tokenizer, min(engine.capacity.n_positions, engine.arch.n_ctx_train)
    fact, cue = tokenizer.encode(f"{_CUE} {_SECRET}. Remember it.\n\n", add_bos=True), tokenizer.encode(f"\n\n{_CUE}")
    n_tokens = pace.n_prompt(256, window - _N_REPLY, _RECALL_STEPS)
    log.info("reading %s tokens, to recall a fact from the first", f"{n_tokens:,}")
    prompt = [*fact, *_filler(tokenizer, n_tokens - len(fact) - len(cue)), *cue]
    (reply,) = run_together(engine, [Request(prompt, Sampling(temperature=0), _N_REPLY, cache_prompt=False, slot=0)])
    is_recalled = _SECRET in tokenizer.decode(token for token, _, _ in reply.bits if token is not None)
    summary = f"a fact was {'recalled' if is_recalled else 'missed'} from {n_tokens:,} positions back"
    summary += f", since all {window:,} would take too long here" * (n_tokens < window - _N_REPLY)
    figures = {"positions": n_tokens, "recalled": is_recalled}
    if is_recalled or is_bonsai:
        yield judged("Recall", is_recalled, summary, figures, f"try -ctk q8_0 -ctv q8_0 and a smaller -c; {REPORT_IT}")
    else:
        yield Verdict("Recall", "noted", summary, figures)
    yield _time_at(engine, n_tokens, reply.timings.report()["prompt_per_second"])
