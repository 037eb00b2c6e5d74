"""The Exactness check: however a reply is computed, its tokens and log-probabilities have the same bits.

The served engine may have one slot and no slow tier. So a second one, the twin, has two slots, a boundary between the
tiers that every reply passes, and other chunks for its prompts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

from ggtool.engine.build.assembly import Layout
from ggtool.engine.build.drafter_kinds import DRAFTERS
from ggtool.engine.engine import Engine
from ggtool.engine.request import Done, Event, Failed, Request, Timings, Token
from ggtool.engine.sampler import Sampler
from ggtool.engine.scoring import read_tokens
from ggtool.engine.settings import EngineSettings, Sampling
from ggtool.errors import GgtoolError
from ggtool.measure.doctor.pace import Pace
from ggtool.measure.doctor.verdict import REPORT_IT, Verdict, judged
from ggtool.models.batch import Span

TWIN_POSITIONS = 512
_BOUNDARY = 16
_GREEDY = Sampling(temperature=0, ignore_eos=True)
_N_TOP = 3
Bits = list[tuple[int | None, float, list[tuple[int, float]]]]  # each token, its log-probability and the likeliest


@dataclass(frozen=True)
class Reply:
    bits: Bits
    timings: Timings


def make_requests(tokens: Sequence[int], pace: Pace) -> list[Request]:
    """Return a request whose reply crosses the twin's boundary, and one whose prompt does."""
    lengths, n_reply = (_BOUNDARY - 4, pace.n_prompt(28, 320)), pace.n_reply(12, 48)
    prompts = (list(islice(cycle(tokens), skipped, skipped + n)) for skipped, n in enumerate(lengths))
    return [Request(prompt, _GREEDY, n_reply, n_probs=_N_TOP, cache_prompt=False) for prompt in prompts]


def plain_reply(engine: Engine, request: Request) -> Bits:
    """Decode one token a pass, with no drafts and no cache. It overwrites slot 0."""
    tokens, sampler, bits = list(request.prompt), Sampler(request.sampling, engine.tokenizer), Bits()
    read_tokens(engine, tokens[:-1])
    engine.backend.reserve_disk(0, len(tokens) + request.max_tokens)
    for _ in range(request.max_tokens):
        (choice,) = engine.trunk.run([Span(0, len(tokens) - 1, tokens[-1:], 1)], [sampler.rule(tokens, (), _N_TOP)])
        if choice.token is None:
            raise GgtoolError(f"the model's logits at position {len(tokens)} are not finite")
        tokens.append(choice.token)
        bits.append((choice.token, choice.logprob, choice.top))
    return bits


def erase_slots(engine: Engine) -> None:
    """Forget every prompt, or the log would explain why the next one reuses so little."""
    for slot in range(engine.capacity.n_slots):
        engine.erase_slot(slot)


def run_together(engine: Engine, requests: Sequence[Request]) -> list[Reply]:
    if not any(request.cache_prompt for request in requests):
        erase_slots(engine)
    events: list[list[Event]] = [[] for _ in requests]
    jobs = [engine.submit(request, own.append) for request, own in zip(requests, events, strict=True)]
    while not all(job.is_over for job in jobs):
        engine.step()
    replies = []
    for *tokens, end in events:
        if isinstance(end, Failed):
            raise end.error
        assert isinstance(end, Done)
        replies.append(Reply([(t.id, t.logprob, t.top) for t in tokens if isinstance(t, Token)], end.timings))
    return replies


def learned_drafter(layout: Layout) -> str | None:
    return next((name for name in layout.drafts if DRAFTERS[name].source != "context"), None)


def twin_settings(served: EngineSettings, layout: Layout) -> EngineSettings:
    """Return the twin's settings. It always drafts, and by the head or drafter alone, so that this can be judged."""
    drafter = learned_drafter(layout) or next(iter(layout.drafts), "none")
    n_drafts = min(3, layout.drafts.get(drafter, 0))
    twin = replace(served, n_slots=2, kv_unified=True, n_ctx=TWIN_POSITIONS, kv_vram_cells=2 * _BOUNDARY, images=None)
    twin = replace(twin, prefill_rows=24, cache_bytes=None, max_checkpoints=EngineSettings.max_checkpoints)
    twin = replace(twin, spec_type=drafter, max_draft=n_drafts, max_copy=n_drafts, min_copy_match=1)
    return replace(twin, draft_sampling="coupled", draft_p_min=0, draft_depth_max=0)


def twin_replies(twin: Engine, requests: list[Request]) -> dict[str, list[Reply]]:
    """Return the replies of each way of running the requests."""
    cached = [replace(request, cache_prompt=True, slot=slot) for slot, request in enumerate(requests)]
    return {
        "tiered": [run_together(twin, [request])[0] for request in cached],
        "cached": [run_together(twin, [request])[0] for request in cached],
        "batched": run_together(twin, requests),
    }


def check_exactness(plain: list[Bits], others: dict[str, list[Reply]]) -> Verdict:
    wrong = [way for way, replies in others.items() if [reply.bits for reply in replies] != plain[: len(replies)]]
    timings = [reply.timings for replies in others.values() for reply in replies]
    figures = {
        "tokens": sum(each.n_predicted for each in timings),
        "drafted_tokens": sum(each.n_drafted for each in timings),
        "cached_tokens": sum(each.n_cached for each in timings),
    }
    outcome = "differ from plain ones" if wrong else "have the same bits as plain ones"
    summary = f"{', '.join(wrong or others)} replies {outcome}: " + "{} tokens, with {} drafted and {} from the cache"
    advice = f"a reply may change with drafting or load; --spec-type none and -np 1 make that rarer; {REPORT_IT}"
    return judged("Exactness", not wrong, summary.format(*figures.values()), figures, advice)
