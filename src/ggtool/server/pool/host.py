"""A model's process: the engine runs on the main thread, and a second thread takes the server's calls."""

import gc
import logging
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from ggtool import system
from ggtool.backends.select import GPU_APIS
from ggtool.engine.engine import Engine
from ggtool.engine.request import Done, Event, Failed, Progress, Request, Token
from ggtool.engine.status import Status
from ggtool.errors import GgtoolError, RequestError
from ggtool.formats.images import pixels_of
from ggtool.processes.parent import Parent
from ggtool.processes.workers import Workers
from ggtool.progress import format_gib
from ggtool.prompting.prepared import PreparedRequest, answer_grammar
from ggtool.resolve.loaded_model import LoadedModel, load_model
from ggtool.resolve.resolved import resolve
from ggtool.server.errors import StatusError, StoppingError
from ggtool.server.pool.description import describe_model
from ggtool.server.pool.matcher import constrained, start_early
from ggtool.server.pool.protocol import Facts, Launch
from ggtool.text.grammars.matcher import matcher_for

log = logging.getLogger(__name__)

MAX_LOGPROBS = 1 << 24  # in one reply
BATCH_SECONDS = 0.1  # for which tokens gather. Waking the server takes a core from the model


def _too_many_logprobs() -> RequestError:
    return RequestError("logprobs", f"the reply has more than the limit of {MAX_LOGPROBS}")


def _hidden(fault: Exception) -> GgtoolError:
    """Log a fault in ggtool itself, and return what a client may read of it."""
    log.error("an internal error", exc_info=fault)
    return GgtoolError("an internal error; the server's log has the details")


def _explained(error: Exception) -> GgtoolError:
    """Say in one line why the model could not load or go on."""
    if isinstance(error, GgtoolError | OSError | MemoryError):
        return GgtoolError(" ".join(str(error).splitlines()) or "out of memory")
    return _hidden(error)


class _Generation:
    """The choices of one reply. Each is queued as the last one ends, and so finds its prompt cached."""

    def __init__(self, engine: Engine, requests: list[Request], answer: Callable[..., None]) -> None:
        self._engine, self._requests, self._answer = engine, deque(requests), answer
        self._n_logprobs = sum(len(each.prompt) * (1 + each.n_probs) for each in requests if each.scores_prompt)
        if self._n_logprobs > MAX_LOGPROBS:
            raise _too_many_logprobs()
        self._lock = threading.RLock()
        with self._lock:  # the engine's thread may emit before `enqueue` has returned
            self._job = engine.enqueue(self._requests.popleft(), self._emit)
            answer(None)

    def cancel(self) -> None:
        with self._lock:
            self._requests.clear()
            self._job.cancel()

    def _emit(self, event: Event) -> None:
        """Queue an event for the server, with the reply's timings so far. A GPU idles while this runs."""
        with self._lock:
            if isinstance(event, Token) and event.top:
                self._n_logprobs += len(event.top)
                event = replace(event, top=np.array(event.top))  # type: ignore[arg-type]  # a sixth of the memory
                if self._n_logprobs > MAX_LOGPROBS:
                    self.cancel()
                    event = Failed(_too_many_logprobs())
            if isinstance(event, Failed):
                return self._answer(event.error)
            # Progress gets a copy, since the job's timings go on changing until the answer is sent.
            timings = replace(self._job.timings) if isinstance(event, Progress) else self._job.timings
            self._answer((event, timings))
            if isinstance(event, Done) and self._requests:
                try:
                    self._job = self._engine.enqueue(self._requests.popleft(), self._emit)
                except GgtoolError as error:
                    self._answer(error)


def _facts(model: LoadedModel) -> Facts:
    engine, tokenizer = model.engine, model.tokenizer
    return Facts(
        text=model.bare(),
        path=str(model.file.path),
        description=describe_model(model, model.file, tokenizer.infill is not None),
        n_ctx_train=engine.arch.n_ctx_train,
        width=engine.arch.width,
        bos_token=tokenizer.text_of(tokenizer.bos),
        eos_token=tokenizer.text_of(tokenizer.eos),
        end_ids=tokenizer.end_ids,
        backend=engine.backend.name,
        kv_vram_cells=engine.plan.kv_vram_cells,
        max_draft=engine.max_draft,
        pid=os.getpid(),
        vram_bytes=engine.plan.vram_bytes,
        ram_bytes=engine.plan.host_bytes,
    )


def _memory_line(model: LoadedModel) -> str:
    plan = model.engine.plan
    items = ", ".join(f"{item} {format_gib(n_bytes)}" for item, n_bytes in plan.items.items() if n_bytes)
    n_host_bytes = plan.host_bytes if plan.backend in GPU_APIS else 0  # else it is the same memory
    others = (("host memory", n_host_bytes), ("prompt cache up to", plan.cache_bytes), ("disk", plan.disk_bytes))
    total = f"memory: {format_gib(plan.device_bytes)} of {format_gib(plan.budget.device_bytes)} ({items})"
    return total + "".join(f"; {place} {format_gib(n_bytes)}" for place, n_bytes in others if n_bytes)


class Host:
    """Loads a model and serves it. Each method that the protocol names takes the call's id first."""

    _model: LoadedModel

    def __init__(self, parent: Parent) -> None:
        self._parent, self._is_ready, self._is_stopping = parent, False, False
        self._generations: dict[int, _Generation] = {}
        self._workers: list[Workers] = []  # one for each slot's grammar, and one for images

    def _answer(self, call_id: int, answer: object) -> None:
        self._parent.put_nowait((call_id, answer))

    def generate(self, call_id: int, choices: list[PreparedRequest], owner: str) -> None:
        """Answer None once the first choice is queued, and then each event."""
        # The choices of a prompt share its tokens, and differ only in their seeds.
        for choice in {id(choice.request.prompt): choice for choice in choices}.values():
            self._model.engine.check(choice.request)
        requests = [replace(constrained(self._model, each, self._free_workers), owner=owner) for each in choices]
        self._generations[call_id] = _Generation(self._model.engine, requests, partial(self._answer, call_id))

    def cancel(self, call_id: int) -> None:
        if generation := self._generations.pop(call_id, None):
            generation.cancel()

    def _status(self) -> Status:
        """Return the engine's status, with only the sampling and the limit of each request."""
        status = self._model.engine.status()
        briefs = (slot.request and Request([], slot.request.sampling, slot.request.max_tokens) for slot in status.slots)
        return replace(status, slots=[replace(slot, request=next(briefs)) for slot in status.slots])

    def status(self, call_id: int) -> None:
        self._answer(call_id, self._status())

    def act_on_slot(self, call_id: int, action: str, *arguments: object) -> None:
        """Save or restore a slot, between two rounds."""
        engine = self._model.engine
        outcome = engine.call(partial(getattr(engine, f"{action}_slot"), *arguments))
        outcome.add_done_callback(lambda _: self._answer(call_id, outcome.exception() or outcome.result()))

    def erase_slot(self, call_id: int, index: int) -> None:
        """Erase a slot, and answer once its conversations have left the disk too."""

        def erase() -> None:
            try:
                n_tokens, removal = self._model.engine.erase_slot(index)
            except GgtoolError as error:
                return self._answer(call_id, error)
            if removal is None:
                return self._answer(call_id, n_tokens)
            removal.add_done_callback(lambda done: self._answer(call_id, done.exception() or n_tokens))

        self._model.engine.call(erase)

    def stop(self, call_id: int = -1) -> None:
        """Fail what still runs, finish writing the prompt cache, and exit."""
        self._is_stopping = True
        if not self._is_ready:
            return self._parent.interrupt()  # so that a download or a graft removes its temporary files
        with suppress(GgtoolError):  # it has stopped already
            self._model.engine.call(lambda: None)  # ends its wait for a request

    def _take_call(self, call_id: int, method: str, arguments: tuple[object, ...]) -> None:
        try:
            getattr(self, method)(call_id, *arguments)
        except Exception as error:
            self._answer(call_id, error if isinstance(error, GgtoolError) else _hidden(error))

    def take_calls(self) -> None:
        try:
            while True:
                self._take_call(*self._parent.receive())
        finally:
            os._exit(1)  # the server has died, and a load or a long pass would not notice

    def load(self, launch: Launch) -> None:
        settings = launch.settings
        system.use_cores(settings.threads)
        if launch.auto_flags is not None:
            from ggtool.resolve.auto_recipe import choose_recipe

            settings = choose_recipe(launch.auto_flags)
        if settings.slot_save_path:
            system.expand_home(settings.slot_save_path).mkdir(parents=True, exist_ok=True)
        resolved = resolve(settings)
        self._parent.put_nowait(resolved.text.bare())
        self._model = model = load_model(resolved)
        if grammar := answer_grammar(model):
            matcher_for(model.masks, grammar)  # the server's own, which every request would meet
        self._free_workers = [Workers(model.bare().with_tokenizer) for _ in range(model.n_slots)]
        self._workers = [*self._free_workers, decoder := Workers(dict)]
        if model.engine.backend.is_queued:
            start_early(model, self._free_workers[-1])
        if model.engine.images:
            model.engine.images.decode = partial(decoder.submit, "prompt", pixels_of)
        model.engine.emit_in_batches(BATCH_SECONDS)
        gc.freeze()  # or each full collection would walk all that has been loaded, with every thread waiting
        log.info("%s", _memory_line(model))

    def run(self) -> None:
        engine, self._is_ready = self._model.engine, True
        farewell: GgtoolError = StoppingError()
        try:
            self._parent.put_nowait(_facts(self._model))
            while not self._is_stopping:
                engine.step(wait_seconds=0.2)
        except Exception as error:  # such as a lost GPU
            cause = _explained(error)
            farewell = StatusError(503, f"the model failed: {cause}")
            raise cause from None
        finally:
            engine.abort(farewell)
            for workers in self._workers:
                workers.close(farewell)
            engine.flush()
            self._parent.put_nowait(self._status())


def host_model(parent: Parent) -> int:
    """The main function of a model's process."""
    launch, host = parent.receive(), Host(parent)
    threading.Thread(target=host.take_calls, name="calls", daemon=True).start()
    system.on_window_close(host.stop)  # Windows ends every process of the console, and need not tell the server first
    try:
        host.load(launch)
        host.run()
    except Exception as error:
        parent.put_nowait(_explained(error))
        return 1
    return 0
