"""Try heads in the real engine, greedily and with copying off, on prompts that no training has seen."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ggtool.engine.engine import Engine
from ggtool.engine.request import Request, Timings
from ggtool.engine.settings import EngineSettings, Sampling
from ggtool.formats.gguf_read import Gguf
from ggtool.measure.draft_bench import Reply, fresh_reply
from ggtool.training.fitting.objective import N_DRAFTS
from ggtool.training.pace import stage_progress
from ggtool.training.runtime import using_engine
from ggtool.weights.architecture import head_block_keys

REPLY_TOKENS = 192
_LEAST_TOKENS = 16
_GREEDY = Sampling(temperature=0)


@dataclass(frozen=True)
class Score:
    """The drafting figures of some replies. Their first tokens come from the prompts' passes, and are not counted."""

    tokens: int
    tokens_per_round: float
    tokens_per_second: float
    drafted: int
    accepted: int

    @staticmethod
    def of(replies: Sequence[Reply]) -> "Score":
        total = sum((timings for _, timings in replies), Timings())
        n_tokens = total.n_predicted - len(replies)
        per_round, per_second = n_tokens / max(1, total.n_rounds), n_tokens / (total.predicted_seconds or 1)
        return Score(n_tokens, per_round, per_second, total.n_drafted, total.n_accepted)


@dataclass(frozen=True)
class Verdict:
    prompts: int
    drafts: int
    plain: Score
    before: Score | None  # with the head that training started from
    after: Score
    same_text: bool  # with each head as without one


def with_head(trunk: Gguf, head: Gguf) -> Gguf:
    """Return the header that `graft` would write, without writing it."""
    metadata = replace(trunk.metadata, values=trunk.metadata.values | head_block_keys(trunk.metadata))
    return replace(trunk, metadata=metadata, tensors=trunk.tensors | head.tensors)


def _warm_up(engine: Engine, prompt: list[int]) -> float:
    """Run a short reply, and return the seconds that a token took."""
    _, timings = fresh_reply(engine, Request(prompt, replace(_GREEDY, ignore_eos=True), 5))
    return timings.predicted_seconds / 4


def _while_time_lasts(prompts: Sequence[list[int]], seconds: float, token_seconds: float) -> Iterator[Request]:
    """Yield a request for each prompt while there is time for a reply. The first is made in any case."""
    end = time.monotonic() + seconds
    for index, prompt in enumerate(prompts):
        n_tokens = min(REPLY_TOKENS, int((end - time.monotonic()) / max(token_seconds, 1e-6)))
        if n_tokens >= _LEAST_TOKENS or not index:
            yield Request(prompt, _GREEDY, max(n_tokens, _LEAST_TOKENS))


def judge(
    trunk: Gguf, before: Gguf | None, after: Gguf, settings: EngineSettings, prompts: list[list[int]], seconds: float
) -> Verdict:
    """Compare the heads. The trunk alone answers for its share of `seconds`, and each head gets the same requests."""
    heads, requests = [head for head in (before, after) if head], list[Request]()

    def answer(engine: Engine) -> list[Reply]:
        token_seconds, replies = _warm_up(engine, prompts[0]), []
        if engine.max_draft:
            asked = iter(requests)
        else:  # a poor head can double the time
            asked = _while_time_lasts(prompts, seconds / (1 + 2 * len(heads)), token_seconds)
        with stage_progress("judging", is_logged=False) as show:
            for request in asked:
                requests.extend([] if engine.max_draft else [request])
                replies.append(fresh_reply(engine, request))
                show(len(replies) / len(prompts), str(engine.chain))
        return replies

    drafting = replace(settings, spec_type="draft-mtp", max_draft=N_DRAFTS, draft_p_min=0, draft_depth_max=0)
    plain = using_engine(trunk, settings, answer)
    drafted = [using_engine(with_head(trunk, head), drafting, answer) for head in heads]
    ids = [[[token.id for token in tokens] for tokens, _ in replies] for replies in (plain, *drafted)]
    same_text = all(each == ids[0] for each in ids)
    scores = list(map(Score.of, drafted))
    return Verdict(len(plain), N_DRAFTS, Score.of(plain), scores[0] if before else None, scores[-1], same_text)
