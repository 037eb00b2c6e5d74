"""A model's process, as the server sees it."""

import asyncio
import itertools
import math
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from copy import copy
from typing import Any

from ggtool import system
from ggtool.engine.request import Timings
from ggtool.engine.status import RoundCounts, Status
from ggtool.errors import GgtoolError
from ggtool.processes.child import Child
from ggtool.processes.workers import Workers
from ggtool.resolve.text_model import TextModel
from ggtool.server.errors import StoppingError
from ggtool.server.pool.pictures import Pictures
from ggtool.server.pool.protocol import Call, Facts, Launch, Method

MAX_PREPARING = 2  # requests in workers at once: a slow one leaves room for the others
STOP_SECONDS = 120  # to exit before it is killed. It may have gigabytes of prompt cache to write first
STOP_LOADING_SECONDS = 2
AT_REST = Status([], Timings(), 0, 0, 0, RoundCounts())


async def next_answer(answers: asyncio.Queue[Any]) -> Any:
    if isinstance(answer := await answers.get(), BaseException):
        raise answer
    return answer


class ModelProcess:
    """Starts the process and carries calls to it. It belongs to the event loop."""

    text: TextModel  # once it is ready

    def __init__(self, label: str, launch: Launch, changed: Callable[[], None]) -> None:
        """`label` starts each of its lines in the log. `changed` is called once it is ready, and once it has exited."""
        self.label, self.is_stopping, self.has_exited = label, False, asyncio.Event()
        self.is_leaving = False  # it takes no more requests, and stops after those that it has
        self.last_used = 0.0  # by `perf_counter`: on Windows `monotonic` ticks only every 16 ms
        self.idle_seconds = seconds if (seconds := launch.settings.sleep_idle_seconds) > 0 else math.inf
        self.facts: Facts | None = None
        self.status = AT_REST  # when it was last asked for
        self.exit_code: int | None = None
        self.problem = ""  # why it exited unasked
        self._farewell: GgtoolError = StoppingError()  # for a request that outlives the process
        self.workers = Workers(dict)  # which prepare its requests, once they have its tokenizer
        self.pictures: Pictures | None = None  # if it reads images
        self._changed, self._loop = changed, asyncio.get_running_loop()
        self._ids, self._calls = itertools.count(), dict[int, asyncio.Queue[Any]]()
        self._child, self._writer = Child("ggtool.server.pool.host:host_model", label), ThreadPoolExecutor(1, "calls")
        self._writer.submit(self._child.send, launch)
        threading.Thread(target=self._read, name="answers", daemon=True).start()

    @property
    def is_ready(self) -> bool:
        return self.facts is not None

    def _read(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            with suppress(EOFError):
                while True:
                    messages = self._child.receive()
                    for text in (each for each in messages if isinstance(each, TextModel)):
                        self.text, self.workers = text, Workers(text.bare().with_tokenizer, MAX_PREPARING, self.label)
                        if text.image_reader:
                            self.pictures = Pictures(text.image_reader, text.n_positions, self.label)
                        with suppress(GgtoolError):  # which the load will report
                            text.with_tokenizer()  # while the weights load
                    self._loop.call_soon_threadsafe(self._take, messages)
            self._loop.call_soon_threadsafe(self._end, self._child.process.wait())

    def _take(self, messages: list[object]) -> None:
        for message in messages:
            match message:
                case (int(call_id), answer) if call_id in self._calls:
                    self._calls[call_id].put_nowait(answer)
                case Facts():
                    self.facts = message
                    self._changed()
                case Status():
                    self.status = message
                case GgtoolError():
                    self.problem = str(message)

    def fail_calls(self, error: GgtoolError) -> None:
        """Fail the calls in progress with `error`, and keep it for those that outlive the process."""
        self._farewell = copy(error)  # a raised error would keep its request alive through its traceback
        for answers in self._calls.values():
            answers.put_nowait(copy(error))

    def _end(self, exit_code: int) -> None:
        self.exit_code, self.problem = exit_code, self.problem or f"its process ended with exit code {exit_code}"
        self.fail_calls(self._farewell if self.is_stopping else GgtoolError(f"the model failed: {self.problem}"))
        self.workers.close(self._farewell)
        if self.pictures:
            self.pictures.worker.close(self._farewell)
        self.has_exited.set()
        # This process's tokenizer takes 230 MB for the 27B, and is free once the last requests have let go of it.
        self._loop.call_later(0.5, self._loop.run_in_executor, None, system.return_freed_memory)
        self._changed()

    @asynccontextmanager
    async def calling(self, method: Method, *arguments: object) -> AsyncIterator[asyncio.Queue[Any]]:
        """Call a method of the child's `Host`, and yield its answers. To leave the block cancels a generation."""
        if self.exit_code is not None:
            raise copy(self._farewell)
        call = Call(next(self._ids), method, arguments)
        answers = self._calls[call.id] = asyncio.Queue()
        try:
            await self._loop.run_in_executor(self._writer, self._child.send, call)
            yield answers
        finally:
            del self._calls[call.id]
            if method == "generate":
                self._writer.submit(self._child.send, Call(call.id, "cancel"))

    async def ask(self, method: Method, *arguments: object) -> Any:
        async with self.calling(method, *arguments) as answers:
            return await next_answer(answers)

    def stop(self) -> None:
        if not self.is_stopping:
            self.is_stopping = self.is_leaving = True
            self._writer.submit(self._child.send, Call(-1, "stop"))
            seconds = STOP_SECONDS if self.is_ready else STOP_LOADING_SECONDS
            self._loop.call_later(seconds, self._child.process.kill)
