"""Runs a batch: it keeps every slot busy, and writes the answers in the input's order."""

import logging
import sys
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from ggtool import system
from ggtool.chat.batch.answers import Tally, answer_line, pass_answered
from ggtool.chat.batch.prompts import Label, Line, Prompts
from ggtool.chat.model import Json, Model
from ggtool.errors import GgtoolError, RequestError
from ggtool.formats.output import check_target
from ggtool.progress import line_progress

log = logging.getLogger(__name__)

MAX_AHEAD = 1024  # lines that may start while an earlier one is unanswered. Their answers wait in memory


def _start(model: Model, body: Json | RequestError) -> Future[Json]:
    if not isinstance(body, RequestError):
        return model.submit(body)
    refused = Future[Json]()
    refused.set_exception(body)
    return refused


def _in_order(model: Model, prompts: Iterator[Line], n_at_once: int) -> Iterator[Line]:
    """Yield each line's reply or refusal. Any other error ends the batch, with that line unanswered."""
    started, running = deque[tuple[Label, Future[Json]]](), list[Future[Json]]()
    while True:
        running = [future for future in running if not future.done()]
        if started and started[0][1].done():
            label, future = started.popleft()
            yield label, error if isinstance(error := future.exception(), RequestError) else future.result()
        elif len(running) < n_at_once and len(started) < MAX_AHEAD and (prompt := next(prompts, None)):
            running.append(_start(model, prompt[1]))
            started.append((prompt[0], running[-1]))
        elif started:
            model.wait(running)
        else:
            return


@contextmanager
def _opened(output: Path | None, source: Path | None) -> Iterator[BinaryIO]:
    if output is None:
        yield sys.stdout.buffer
        return
    check_target(output, 0, [source] if source else [])
    with output.open("a+b") as file:
        if not system.try_lock(file):
            raise GgtoolError(f"{output}: another batch is writing it")
        yield file


def run_batch(prompts: Prompts, output: Path | None, open_model: Callable[[], Model], n_at_once: int | None) -> Tally:
    """Answer the prompts that `output` does not. None is standard output. Both files are checked before the load."""
    n_prompts, remaining = prompts.count(), iter(prompts)
    if (first := next(remaining, None)) is None:
        raise GgtoolError(f"{prompts.name}: it holds no prompt")
    remaining = chain([first], remaining)
    with _opened(output, prompts.path) as file:
        tally, remaining = pass_answered(file, remaining) if output else (Tally(), remaining)
        model = open_model()
        if tally.model not in (None, name := model.description.name):
            raise GgtoolError(f"{output}: its answers are from {tally.model}, and not {name}; choose another output")
        model.count_tokens([{"role": "user", "content": "a"}])  # a bad flag must not become the error of every line
        if tally.n_lines:
            log.info("%s already answers %s of the lines", output, f"{tally.n_lines:,}")
        with line_progress(tally.n_lines, n_prompts) as advance:
            for label, outcome in _in_order(model, remaining, n_at_once or model.description.n_slots):
                file.write(answer_line(label, outcome))
                file.flush()
                tally.n_lines += 1
                if isinstance(outcome, RequestError):
                    tally.n_errors += 1
                    log.warning("line %d: %s", label.number, outcome)
                advance(1)
    return tally
