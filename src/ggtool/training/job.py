"""`train-head` from end to end: plan, collect, fit, judge. Only one stage's model is in memory at a time."""

import hashlib
import json
import logging
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ggtool.engine.engine import Engine
from ggtool.formats.gguf_read import Gguf, read_gguf
from ggtool.formats.gguf_write import Writable, write_gguf
from ggtool.formats.output import check_target
from ggtool.hub import sources
from ggtool.progress import byte_progress, format_bytes, format_gib
from ggtool.recipe.schema import Settings
from ggtool.resolve.preparation import prepare_files
from ggtool.resolve.text_model import template_source
from ggtool.rewrite.graft.bare_trunk import bare_trunk
from ggtool.rewrite.graft.donor import Head
from ggtool.rewrite.graft.head_form import HeadForm, in_type, read_head
from ggtool.rewrite.graft.job import head_file_keys
from ggtool.rewrite.provenance import TrainedFor
from ggtool.store.entries import Entry
from ggtool.text.chat_template import ChatTemplate
from ggtool.text.tokenizer import Tokenizer
from ggtool.training.collecting import MIN_REPLIES, REPLY_TOKENS, Collector, collect
from ggtool.training.fitting.budget import FreeMemory, plan_disk, plan_fitting
from ggtool.training.fitting.fitter import Fitter, Point, Schedule
from ggtool.training.fitting.head_weights import as_tensors, head_specs, new_network
from ggtool.training.fitting.tables import Tables
from ggtool.training.judging import Verdict, judge
from ggtool.training.prompt_files import read_conversations
from ggtool.training.prompts import Prompter, Prompts, Question, built_in_prompts
from ggtool.training.replies import Replies
from ggtool.training.runtime import for_one_sequence, torch_runtime, using_engine, with_most_slots
from ggtool.training.turns import prompts_of
from ggtool.training.workspace import Workspace, entry_for, open_workspace
from ggtool.weights.architecture import check_model, head_block_keys, head_names

log = logging.getLogger(__name__)

_COLLECTING_SHARE = 0.55  # of the time
_JUDGING_SHARE = 0.06


@dataclass(frozen=True)
class Order:
    output: Path
    prompt_files: tuple[Path, ...] = ()
    minutes: float = 60
    max_steps: int | None = None
    data_bytes: int | None = None
    prompt_tokens: int = 1024


@dataclass(frozen=True)
class Report:
    output: str | None  # None if there is a `problem`
    bytes: int
    head_type: str
    trunk_sha256: str
    tokens: int  # of replies
    steps: int
    minutes: float
    curve: list[Point]
    verdict: Verdict
    problem: str | None


def _starting_head(model: Gguf, trunk: Gguf, settings: Settings) -> Head | None:
    if settings.head:
        return read_head(sources.locate(settings.head), trunk, HeadForm(settings.head_norms))
    return read_head(model.path, trunk, HeadForm()) if head_names(model) else None


def _problem(verdict: Verdict) -> str | None:
    before, after = (verdict.before or verdict.plain).tokens_per_round, verdict.after.tokens_per_round
    if not verdict.same_text:
        return "drafting changed the text, so the head is not written; run `ggtool doctor`"
    if after > before:
        return None
    return (
        f"the new head is no better than {'the one it started from' if verdict.before else 'none'}, at {after:.3f} "
        f"tokens a round against {before:.3f}, so it is not written; more --minutes continue the training"
    )


class _Job:
    """One training run. Whatever can be refused is refused on construction, from headers and sizes."""

    def __init__(self, model: Gguf, settings: Settings, order: Order) -> None:
        self._order, self._bare, self._type_name = order, bare_trunk(model), settings.head_type or "Q8_0"
        self._trunk = trunk = self._bare.model
        self._arch, self._start = check_model(trunk), _starting_head(model, trunk, settings)
        self._inputs = (*model.paths, *(self._start.paths if self._start else ()), *order.prompt_files)
        head_bytes = sum(spec.n_bytes for spec in head_specs(self._arch, self._type_name).values())
        check_target(order.output, head_bytes, self._inputs)

        n_positions = min(order.prompt_tokens + REPLY_TOKENS, self._arch.n_ctx_train)
        tokenizer, n_prompt = Tokenizer(trunk.metadata), max(n_positions - REPLY_TOKENS, min(16, n_positions // 2))
        self._prompter = Prompter(tokenizer, ChatTemplate(template_source(trunk, settings), tokenizer), n_prompt)
        self._settings = for_one_sequence(settings.engine(), n_positions)
        self._plan = plan_fitting(trunk, n_positions, FreeMemory.found(self._settings))

    def run(self, prompts: Prompts, started: float) -> Report:
        order, unseen = self._order, list(map(self._prompter.tokens, prompts.unseen))
        with byte_progress("hashing the trunk", self._bare.data_bytes) as advance:
            trained_for = TrainedFor(self._trunk.path.name, self._bare.stream_data(lambda _: None, advance))
        entry = self._entry(trained_for, prompts)
        data_bytes = plan_disk(self._arch, entry.folder, order.data_bytes)
        log.info(
            "fitting will take %s on %s, and replies up to %s in %s",
            *(format_gib(self._plan.device_bytes), self._plan.device, format_bytes(data_bytes), entry.folder),
        )
        with open_workspace(entry, f"a head for {self._trunk.path.name}", started) as work:
            replies = Replies(work.folder, self._arch.width)
            if replies.has_lost_some:
                work.start_again()
            if work.is_resumed:
                log.info("resuming after %.1f minutes, with %s tokens", work.seconds() / 60, f"{replies.n_anchors:,}")
            self._collect(work, replies, prompts, data_bytes // replies.row_type.itemsize)
            n_steps, curve = self._fit(work, replies, after := work.folder / "after.gguf", trained_for)
            verdict = self._judge(work, read_gguf(after), unseen)
            n_bytes, minutes = 0, work.seconds() / 60
            if not (problem := _problem(verdict)):
                n_bytes = self._write(order.output, [*read_gguf(after).tensors.values()], trained_for)
                work.remove()
        facts = (self._type_name, trained_for.sha256, replies.n_anchors, n_steps, minutes, curve, verdict, problem)
        return Report(None if problem else str(order.output), n_bytes, *facts)

    def _entry(self, trained_for: TrainedFor, prompts: Prompts) -> Entry:
        identity = self._identity(trained_for, prompts.questions) + prompts.digest
        return entry_for(identity, self._identity(trained_for, prompts.as_released) if prompts.as_released else None)

    def _identity(self, trained_for: TrainedFor, questions: list[Question]) -> str:
        """Return all that decides whether earlier work can be carried on, beside the prompts' digest."""
        facts = (trained_for.sha256, self._prompter.template.source, self._prompter.max_tokens, questions)
        digest = hashlib.sha256(json.dumps(facts).encode())
        if self._start:
            sources.fetch(self._start.stored)
            for chunk in (chunk for tensor in self._start.tensors for chunk in tensor.chunks()):
                digest.update(chunk)
        return digest.hexdigest()

    def _collect(self, work: Workspace, replies: Replies, prompts: Prompts, max_rows: int) -> None:
        until_seconds, before = 60 * self._order.minutes * _COLLECTING_SHARE, work.seconds()
        if len(replies) >= MIN_REPLIES and (before >= until_seconds or work.progress.fitting_since):
            return

        def answer(engine: Engine) -> None:
            work.progress.load_seconds = work.seconds() - before
            collector = Collector(engine, self._prompter.openings(prompts, len(replies)), seed=len(replies))
            collect(collector, replies, work, until_seconds, max_rows)

        using_engine(self._trunk, with_most_slots(self._trunk, self._settings), answer)

    def _fit(self, work: Workspace, replies: Replies, path: Path, trained_for: TrainedFor) -> tuple[int, list[Point]]:
        device, start, progress = torch.device(self._plan.device), self._start, work.progress
        progress.fitting_since = progress.fitting_since or work.seconds()
        work.save_progress()
        end_seconds = 60 * self._order.minutes * (1 - _JUDGING_SHARE) - self._loading_seconds(work)
        schedule = Schedule(bool(start), self._plan.size, progress.fitting_since, end_seconds, self._order.max_steps)
        with torch_runtime():
            network = new_network(self._trunk, start.tensors if start else (), device)
            fitter = Fitter(network, Tables.of(self._trunk, device), replies, work)
            fitter.run(schedule)
            self._write(path, as_tensors(network.weights, self._arch, self._type_name), trained_for)
            outcome = fitter.n_steps, fitter.curve
            del fitter, network
        return outcome

    def _loading_seconds(self, work: Workspace) -> float:
        """Estimate the time that judging spends on loading the trunk: alone, and then with each head."""
        return (3 if self._start else 2) * work.progress.load_seconds

    def _judge(self, work: Workspace, after: Gguf, unseen: list[list[int]]) -> Verdict:
        before = None
        if self._start:
            self._write(path := work.folder / "before.gguf", in_type(self._start, self._type_name).tensors, None)
            before = read_gguf(path)
        total = 60 * self._order.minutes
        seconds = max(total - work.seconds() - self._loading_seconds(work), total * _JUDGING_SHARE / 2)
        return judge(self._trunk, before, after, self._settings, unseen, seconds)

    def _write(self, path: Path, tensors: list[Writable], trained_for: TrainedFor | None) -> int:
        metadata = self._trunk.metadata
        name = metadata.get("general.name", str, self._trunk.path.stem) + " (trained head)"
        keys = head_file_keys(metadata.values | head_block_keys(metadata), name, trained_for)
        return write_gguf(path, keys, tensors, self._inputs)


def train_head(settings: Settings, order: Order, started: float) -> Report:
    """Train a head. The clock runs from `started`, by `time.monotonic`, but not while the model is prepared."""
    prompts = prompts_of(read_conversations(order.prompt_files)) if order.prompt_files else built_in_prompts()
    paused = time.monotonic()
    model = prepare_files(replace(settings, head=None, model_draft=None, spec_type="none")).model
    started += time.monotonic() - paused
    return _Job(model, settings, order).run(prompts, started)
