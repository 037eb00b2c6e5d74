"""One speculative round: draft, run the trunk once over every busy slot, and keep the drafts that it agrees with."""

import time
from collections.abc import Mapping, Sequence
from concurrent import futures
from typing import Any

from ggtool.engine.cache.prompt_cache import PromptCache
from ggtool.engine.drafting.base import Draft
from ggtool.engine.drafting.chain import Chain
from ggtool.engine.job import Job
from ggtool.engine.run.prompt_scores import PromptScorer
from ggtool.engine.run.publisher import Publisher
from ggtool.engine.run.slowdown import SlowdownWatch
from ggtool.engine.slot import Slot
from ggtool.engine.status import RoundCounts
from ggtool.models.batch import Span
from ggtool.models.chooser import Choice, Proposal, Rule
from ggtool.models.trunk import Trunk

_POLL_SECONDS = 0.0005
_UNREAD = Rule()  # for a row whose choice will not be used


def _open_part(job: Job, draft: Draft) -> list[int]:
    """Return the draft's tokens that the reply could go on from: those before the first that would end it."""
    for index, token in enumerate(draft.tokens):
        if token in job.end_ids:
            return draft.tokens[:index]
    return draft.tokens


def _is_being_scored(slot: Slot) -> bool:
    """Whether a slot has prompt tokens left to read whose logits score the tokens after them."""
    return slot.running.request.scores_prompt and len(slot.consumed) < len(slot.running.request.prompt) - 1


def _verify_rules(job: Job, draft: list[int], proposals: Sequence[Proposal], max_adjustments: int) -> list[Rule]:
    """Return a rule for the anchor's row and for each draft token that is worth judging, or none if a mask is late.

    A token that gets no row is still judged by the row before it. Otherwise a sampled draft would be
    dropped for what it is, which skews the distribution.
    """
    rules: list[Rule] = []
    for row, mask in enumerate(job.masks(draft)):
        if row and job.credit <= 0:
            break
        rule = job.rule(draft[:row], job.request.n_probs, mask)
        if (max_adjustments := max_adjustments - len(rule.adjustments)) < 0:
            break
        if row < len(proposals):
            rule.proposal = proposals[row]
        rules.append(rule)
    return rules


class Rounds:
    """Runs speculative rounds. A GPU runs the trunk while the host reads the drafts and makes each row's rule."""

    def __init__(self, trunk: Trunk, chain: Chain, cache: PromptCache, scorer: PromptScorer, prefill_rows: int) -> None:
        self._trunk, self._chain, self._cache, self._prefill_rows = trunk, chain, cache, prefill_rows
        self._backend, self._chooser, self._scorer = trunk.recorder.backend, trunk.chooser, scorer
        self.publisher = Publisher()
        self.n_passes, self.counts = 0, RoundCounts()
        self.slowdown: SlowdownWatch | None = None

    def run(self, slots: Sequence[Slot]) -> None:
        scored, ordinary = [], []
        for slot in slots:
            if (job := slot.running).held_logits is not None:
                self._choose_late(job)
            if _is_being_scored(slot):
                scored.append(slot)
            elif not job.is_over:
                ordinary.append(slot)
        if scored:
            self._run_scoring_pass(scored)
        if ordinary:
            self._run_pass(ordinary)
        if not self._backend.is_queued:
            self.publisher.publish_if_due()

    def _publish_during_pass(self) -> None:
        """On a GPU, emit the tokens that are due, now that the card has its next work."""
        if self._backend.is_queued:
            self.publisher.publish_if_due()

    def _choose_late(self, job: Job) -> None:
        """Choose the token whose mask came too late for its own round."""
        assert job.held_logits is not None
        self._chooser.put_logits(job.held_logits)
        job.held_logits = None
        (choice,) = self._chooser.choose(_verify_rules(job, [], [], self._chooser.max_slot_adjustments))()
        job.take(choice)
        job.publish()

    def _start_pass(self, spans: Mapping[Slot, Span]) -> None:
        for slot, span in spans.items():
            self._cache.protect(slot, span.positions)
        for drafter in self._chain.drafters:
            drafter.before_pass(spans)
        self._trunk.start(list(spans.values()))
        self.n_passes += 1

    def _note_read(self, spans: Mapping[Slot, Span]) -> None:
        """Move the slots past their rows that are certain, and let the drafters read the pass's hidden states."""
        for slot, span in spans.items():
            slot.consumed += span.tokens[: len(span.tokens) - span.n_tentative]
            slot.n_kept = 0
        for drafter in self._chain.drafters:
            drafter.after_pass(spans)

    def _note_prompt_progress(self, slot: Slot) -> None:
        self._cache.note_progress(slot)
        slot.running.report_progress(len(slot.consumed))

    def _run_scoring_pass(self, slots: Sequence[Slot]) -> None:
        """Read and score a chunk of some prompts. They have a pass to themselves, as scoring overwrites the logits."""
        spans, first_row = self._lay_out({slot: Draft() for slot in slots}), 0
        self._start_pass(spans)
        self._publish_during_pass()
        self._chooser.choose([])()  # with no rules, this only waits for the pass to end
        for slot, span in spans.items():
            self._scorer.score(slot.running, span, first_row)
            first_row += len(span.tokens)
        self._note_read(spans)
        for slot in spans:
            self._note_prompt_progress(slot)
            self.counts.add(len(slot.running.tokens))

    def _run_pass(self, slots: Sequence[Slot]) -> None:
        chain = self._chain
        decoding = [slot for slot in slots if slot.running.is_decoding]
        drafts = {slot: Draft() for slot in slots} | chain.draft(decoding, is_alone=len(slots) == 1)
        start = time.perf_counter()
        spans = self._lay_out(drafts)
        self._start_pass(spans)

        draft_seconds = chain.resolve()
        rules = self._make_rules(spans, drafts)
        row_rules: list[Rule] = []
        for slot, own_rules in rules.items():
            row_rules += own_rules + [_UNREAD] * (spans[slot].n_outputs - len(own_rules))
        collect = self._chooser.choose(row_rules)
        self._note_read(spans)
        self._publish_during_pass()
        chain.plan_ahead(decoding, is_alone=len(slots) == 1)

        choices, first_row = collect(), 0
        if len(decoding) == len(slots):
            self._note_cost(slots, len(choices), time.perf_counter() - start - draft_seconds)
        for slot, span in spans.items():
            if slot not in decoding:
                self._note_prompt_progress(slot)
            if span.n_outputs and not rules[slot]:
                slot.running.held_logits = self._chooser.get_logits(first_row)
                slot.running.publish()  # its tokens must not wait for the mask, which may take seconds
            self._settle(slot, drafts[slot], choices[first_row : first_row + len(rules.get(slot, ()))])
            first_row += span.n_outputs

    def _note_cost(self, slots: Sequence[Slot], n_rows: int, seconds: float) -> None:
        """Report the time of a pass that read no prompt."""
        self._chain.planner.add_cost(None, n_rows, seconds)
        if self.slowdown:
            self.slowdown.note(slots, n_rows, seconds)

    def _lay_out(self, drafts: Mapping[Slot, Draft]) -> dict[Slot, Span]:
        """Give each slot its rows. Prompts share a number of them, and the one that is nearest its end goes first."""
        spans: dict[Slot, Span] = {}
        n_prompt_rows = self._prefill_rows
        for slot in sorted(drafts, key=lambda slot: len(slot.running.tokens) - len(slot.consumed)):
            job, position = slot.running, len(slot.consumed)
            if job.is_decoding:
                drafted = _open_part(job, drafts[slot])
                if not self._backend.is_queued:  # a CPU pays for every row, so it drops those that a mask bars
                    drafted = drafted[: max(0, len(job.masks(drafted)) - 1)]
                tokens = [job.tokens[-1], *drafted]
                n_outputs = len(tokens)
            else:
                end = len(job.tokens) - _is_being_scored(slot)  # an ordinary pass reads a scored prompt's last token
                tokens = job.tokens[position : min([position + n_prompt_rows, end, *slot.cuts[:1]])]
                n_prompt_rows -= len(tokens)
                n_outputs = int(position + len(tokens) == len(job.tokens))
            if tokens:
                n_tentative = max(0, n_outputs - 1)
                spans[slot] = Span(slot.index, position, tokens, n_outputs, slot.n_kept, n_tentative, job.images)
        return spans

    def _make_rules(self, spans: Mapping[Slot, Span], drafts: Mapping[Slot, Draft]) -> dict[Slot, list[Rule]]:
        """Return the rules of each slot that has output rows.

        All grammars work at once. Waiting for them costs a job no credit for as long as the card has work.
        """
        judged: dict[Slot, list[int]] = {}
        pending: set[futures.Future[Any]] = set()
        for slot, span in spans.items():
            if span.n_outputs:
                judged[slot] = _open_part(slot.running, drafts[slot])[: span.n_tentative]
                if future := slot.running.ask_for_masks(judged[slot]):
                    pending.add(future)
        while pending and self._backend.is_busy():
            pending = futures.wait(pending, _POLL_SECONDS).not_done
        limit = self._chooser.max_slot_adjustments
        return {
            slot: _verify_rules(slot.running, tokens, drafts[slot].proposals, limit) for slot, tokens in judged.items()
        }

    def _settle(self, slot: Slot, draft: Draft, choices: Sequence[Choice]) -> None:
        """Give the job the trunk's tokens for as long as its draft foretold them."""
        job, n_verified, n_accepted = slot.running, min(len(draft.tokens), len(choices)), 0
        self.publisher.jobs.add(job)
        job.timings.n_drafted += n_verified
        job.timings.n_rounds += job.is_decoding
        for row, choice in enumerate(choices):
            if job.is_over:
                break
            was_drafted = row < n_verified and choice.token == draft.tokens[row]
            n_accepted += was_drafted
            job.timings.n_accepted += was_drafted
            job.take(choice)
            if job.is_over or not was_drafted or job.tokens[-1] != choice.token or row + 1 == len(choices):
                break
            slot.consumed.append(job.tokens[-1])
            slot.n_kept += 1
        self.counts.add(len(job.tokens), n_verified, n_accepted)
        if n_verified and not job.is_over:
            self._chain.learn(slot, n_verified, n_accepted)
