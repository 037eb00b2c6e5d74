"""Compare drafters and draft lengths on whole requests."""

import logging
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ggtool.engine.build.draft_files import draft_lengths
from ggtool.engine.engine import Engine
from ggtool.engine.request import Done, Request, Timings, Token
from ggtool.errors import GgtoolError
from ggtool.recipe.schema import Settings, flag_of
from ggtool.resolve.files import ModelFiles
from ggtool.resolve.loaded_model import LoadedModel, load_model
from ggtool.resolve.resolved import resolve_files
from ggtool.weights.architecture import head_names
from ggtool.weights.dflash import is_dflash

log = logging.getLogger(__name__)

_LENGTHS = (1, 2, 3, 4, 7)
_CHAINED_LENGTHS = (1, 2, 3)
_COPY_LENGTHS = (4, 8, 16, 32)
_LONGEST = 12  # of any variant that drafts with weights

Variant = dict[str, Any]  # settings, by key
Reply = tuple[list[Token], Timings]


@dataclass(frozen=True)
class Result:
    """One variant's figures on one workload. The rate is the median over the repeats, and counts the reply only."""

    workload: str
    settings: Variant
    tokens: int
    tokens_per_second: float
    speed_up: float
    tokens_per_pass: float
    drafted: int
    accepted: int
    same_text: bool | None  # as without drafts. None where it need not be


def flags_of(variant: Variant) -> str:
    return " ".join(f"{flag_of(key)} {value}" for key, value in variant.items())


def _learned_drafters(files: ModelFiles) -> list[str]:
    separate = [] if files.drafter is None else ["draft-dflash" if is_dflash(files.drafter) else "draft-simple"]
    return ["draft-mtp"] * bool(head_names(files.model)) + separate


def variants_of(drafters: Sequence[str]) -> Iterator[Variant]:
    yield from ({"spec_type": name} for name in ("none", "auto"))
    yield from ({"spec_type": "ngram-mod", "spec_ngram_mod_n_max": length} for length in _COPY_LENGTHS)
    for name in drafters:
        yield from ({"spec_type": name, "spec_draft_n_max": length} for length in _LENGTHS)
        yield from ({"spec_type": f"ngram-mod,{name}", "spec_draft_n_max": length} for length in _CHAINED_LENGTHS)
    if "draft-mtp" in drafters:
        yield {"spec_type": "draft-mtp-adaptive"}


def _engine_for(model: LoadedModel, settings: Settings) -> Engine:
    """Return another engine over the same weights and caches. It must keep nothing in them between requests."""
    base, own = model.engine, replace(settings.engine(), max_checkpoints=0)
    layout = replace(base.plan.layout, drafts=draft_lengths(model.file, base.plan.layout.draft_file, own))
    return Engine(base.models, base.tokenizer, replace(base.plan, layout=layout, cache_bytes=0), own)


def fresh_reply(engine: Engine, request: Request) -> Reply:
    """Answer a request from an empty slot, so that nothing is cached, and return its tokens and timings."""
    engine.erase_slot(0)
    *tokens, done = engine.generate(request)
    assert isinstance(done, Done)
    return [token for token in tokens if isinstance(token, Token)], done.timings


def _rate(runs: Sequence[Reply]) -> float:
    return statistics.median(timings.report()["predicted_per_second"] for _, timings in runs)


def compare_drafters(files: ModelFiles, prompts: Mapping[str, str], n_tokens: int, n_repeats: int) -> list[Result]:
    """Time every variant on every prompt. They take turns, so that a change in load falls on all alike."""
    drafters, defaults = _learned_drafters(files), Settings()
    settings = replace(files.settings, spec_draft_n_max=None, spec_ngram_mod_n_max=defaults.spec_ngram_mod_n_max)
    everything = replace(settings, spec_type=",".join(["ngram-mod", *drafters]), spec_draft_n_max=_LONGEST)
    model, variants = load_model(resolve_files(replace(files, settings=everything))), list(variants_of(drafters))
    engines = [_engine_for(model, replace(settings, **variant)) for variant in variants]
    sampling = replace(model.sampling, seed=max(0, model.sampling.seed))
    must_agree = sampling.temperature == 0 or settings.spec_draft_sampling != "probabilistic"

    results = []
    for workload, text in prompts.items():
        tokens = model.template.prompt([{"role": "user", "content": text}], {"enable_thinking": False}).tokens
        request = Request(tokens, sampling, n_tokens)
        runs: list[list[Reply]] = [[] for _ in variants]
        for repeat in range(n_repeats):
            log.info("%s: run %d of %d, with %d settings", workload, repeat + 1, n_repeats, len(variants))
            for engine, own in zip(engines, runs, strict=True):
                own.append(fresh_reply(engine, request))  # another engine has written to the slot since
                if own[-1][1].n_rounds == 0:
                    raise GgtoolError(f"{workload}: the reply ends at its first token, so there is nothing to time")
        for variant, own in zip(variants, runs, strict=True):
            last = own[-1][1]
            results.append(
                Result(
                    *(workload, variant, last.n_predicted, _rate(own), _rate(own) / _rate(runs[0])),
                    *((last.n_predicted - 1) / last.n_rounds, last.n_drafted, last.n_accepted),
                    all(reply == runs[0][0][0] for reply, _ in own) if must_agree else None,
                )
            )
    return results
