"""Runs every check of a model, in an order that needs only one copy of its weights in memory at a time."""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace

from ggtool.backends.base import Backend
from ggtool.backends.gpu.backend import GpuBackend
from ggtool.backends.select import Target
from ggtool.engine.build.assembly import Layout
from ggtool.engine.build.plan import DoesNotFitError
from ggtool.engine.loading import load_engine
from ggtool.engine.request import Timings
from ggtool.errors import GgtoolError
from ggtool.measure.doctor import depth, exactness, language, speed
from ggtool.measure.doctor.answers import check_answers
from ggtool.measure.doctor.files import check_files
from ggtool.measure.doctor.memory import check_memory, resident_bytes
from ggtool.measure.doctor.pace import STEP_SECONDS, Pace, measure_pace
from ggtool.measure.doctor.verdict import REPORT_IT, Verdict
from ggtool.measure.facts import machine_facts, run_facts
from ggtool.measure.profile import read_rate
from ggtool.recipe.schema import Settings
from ggtool.resolve.files import ModelFiles
from ggtool.resolve.loaded_model import LoadedModel, load_model
from ggtool.resolve.preparation import prepare_files
from ggtool.resolve.recognition import recognise
from ggtool.resolve.resolved import resolve_files

_NOISE = "the model is noise"


def _guarded(check: str, run: Callable[[], Iterator[Verdict]]) -> Iterator[Verdict]:
    """Turn an error into a failure of that check, so that the later ones still run and the report is written."""
    try:
        yield from run()
    except (GgtoolError, OSError, MemoryError) as error:
        problem = " ".join(str(error).splitlines()) or "out of memory"
        yield Verdict(check, "failed", problem, advice=f"if that does not say what to do, {REPORT_IT}")


class Examination:
    """One run of `doctor` on a model. `facts` are complete once `verdicts` has ended.

    First the model runs as it would be served, then as the twin of `exactness`, and last on the CPU for comparison.
    """

    _files: ModelFiles
    _pace: Pace

    def __init__(
        self,
        settings: Settings,
        is_full: bool = False,
        passages: Mapping[str, str] = language.PASSAGES,
        step_seconds: float = STEP_SECONDS,
    ) -> None:
        self.facts = machine_facts()
        self._settings = replace(settings, cache_disk=0)  # the user's own prompts stay there
        self._is_full, self._passages, self._step_seconds = is_full, passages, step_seconds
        self._is_noise = self._is_bonsai = False
        self._for_cpu: dict[str, list[language.Scored]] = {}  # by the check that compares them
        self._workloads: dict[str, Timings] = {}
        self._plain: list[exactness.Bits] = []
        self._replies: dict[str, list[exactness.Reply]] = {}

    def _score(self, model: LoadedModel) -> Iterator[Verdict]:
        """Do all that runs the trunk directly, which must come before the engine's first request."""
        engine, passages = model.engine, language.encode_passages(model.tokenizer, self._passages)
        scored, first = language.score_passages(engine, passages, self._pace), next(iter(passages.values()))
        verdict = language.check_language(scored, model.n_vocab)
        self._is_noise = verdict.status == "failed"
        yield verdict
        self._for_cpu["Back ends"] = list(scored.values())
        if self._is_full and engine.backend.name != "cpu":
            self._for_cpu["Depth"] = [depth.score_deep_text(engine, first)]
        self._requests = exactness.make_requests([token for each in passages.values() for token in each], self._pace)

    def _reply_as_served(self, model: LoadedModel) -> Iterator[Verdict]:
        self._plain = [exactness.plain_reply(model.engine, request) for request in self._requests]
        self._replies["served"] = exactness.run_together(model.engine, self._requests[:1])
        yield from ()

    def _ask(self, model: LoadedModel) -> Iterator[Verdict]:
        if self._is_noise:
            yield Verdict("Answers", "skipped", _NOISE)
        else:
            yield check_answers(model, self._pace, self._is_bonsai)

    def _time_workloads(self, model: LoadedModel) -> Iterator[Verdict]:
        self._workloads = speed.time_workloads(model, self._pace)
        yield from ()

    def _examine_served(self, model: LoadedModel, resident_before: int) -> Iterator[Verdict]:
        engine = model.engine
        if model.n_positions < exactness.TWIN_POSITIONS:
            raise GgtoolError(f"the checks need {exactness.TWIN_POSITIONS} positions in each slot; raise -c")
        self._pace = measure_pace(engine, self._step_seconds)
        yield check_memory(engine, resident_before)
        yield from self._score(model)
        yield from _guarded("Exactness", lambda: self._reply_as_served(model))
        yield from _guarded("Answers", lambda: self._ask(model))
        if engine.plan.layout.drafts:
            yield from _guarded("Drafts", lambda: self._time_workloads(model))
        if self._is_full:
            yield from _guarded("Recall", lambda: depth.check_recall(engine, self._pace, self._is_bonsai))
        n_bytes = speed.pass_bytes(model.file, engine.backend.name)
        yield speed.check_speed(self._pace, self._workloads.values(), n_bytes, read_rate(engine.backend))

    def _examine_twin(self, target: Target, layout: Layout) -> Iterator[Verdict]:
        files = self._files
        try:
            twin = load_engine(
                files.model, exactness.twin_settings(files.engine_settings, layout), target, files.drafter
            )
        except DoesNotFitError:
            yield Verdict("Exactness", "skipped", "two slots do not fit, so batches and tiers cannot be tried")
            return
        self._replies |= exactness.twin_replies(twin, self._requests)
        yield exactness.check_exactness(self._plain, self._replies)

    def _judge_drafts(self, layout: Layout) -> Verdict:
        if not layout.drafts or self._is_noise:
            return Verdict("Drafts", "skipped", _NOISE if layout.drafts else "drafting is off")
        alone = self._replies.get("tiered", []) if exactness.learned_drafter(layout) else []
        return speed.check_drafts(self._workloads, [reply.timings for reply in alone])

    def _compare_with_cpu(self) -> Iterator[Verdict]:
        n_positions = max(len(text.tokens) for texts in self._for_cpu.values() for text in texts)
        try:
            cpu = language.load_on_cpu(self._files.model, self._files.engine_settings, n_positions)
        except DoesNotFitError as error:
            reason = f"the CPU cannot hold the model: {next(error.plan.shortfalls())}"
            yield from (Verdict(check, "skipped", reason) for check in self._for_cpu)
            return
        for check, texts in self._for_cpu.items():
            yield language.check_against_cpu(check, cpu, texts, 9 * self._step_seconds / len(texts))

    def _examine(self) -> Iterator[Verdict]:
        self._files = files = prepare_files(self._settings)
        yield check_files(files)
        name = recognise(files.settings.model or str(files.model.path), files.model)
        resolved, resident_before, self._is_bonsai = resolve_files(files), resident_bytes(), name is not None
        self.facts = run_facts(files.model, resolved.plan, resolved.target.backend(1))
        model = load_model(resolved, checks_language=False)
        target, layout = _target_of(model.engine.backend), model.engine.plan.layout
        self.facts = run_facts(files.model, model.engine.plan, model.engine.backend) | {"published_as": name or "none"}
        with closing(target):
            yield from self._examine_served(model, resident_before)
            del model
            gc.collect()
            if self._plain:
                yield from _guarded("Exactness", lambda: self._examine_twin(target, layout))
        gc.collect()
        yield self._judge_drafts(layout)
        if target.device is not resolved.target.device:
            problem = f"{resolved.target.name} failed its start-up check, so the model ran on {target.name}"
            yield Verdict("Back ends", "failed", problem, advice=f"update the GPU's driver; {REPORT_IT}")
        elif target.name != "cpu":
            yield from _guarded("Back ends", self._compare_with_cpu)
        else:
            yield Verdict("Back ends", "skipped", "the model runs on the CPU")

    def verdicts(self) -> Iterator[Verdict]:
        """Yield each check's verdict as soon as it is known."""
        return _guarded("Start", self._examine)


def _target_of(backend: Backend) -> Target:
    return Target(backend.name, backend.device if isinstance(backend, GpuBackend) else None)
