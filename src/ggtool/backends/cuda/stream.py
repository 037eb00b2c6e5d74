"""A CUDA stream with uploads that do not wait, a second one for copies, and a stopwatch that runs on the device."""

import ctypes
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggtool.backends.cuda.driver import call, cu
from ggtool.backends.gpu.arguments import Region
from ggtool.backends.gpu.device import MAX_QUEUED_UPLOAD, Arrival, Copy
from ggtool.backends.stopwatch import Stopwatch

_OUTBOX_BYTES = 4 * MAX_QUEUED_UPLOAD


def host_bytes(address: int, n_bytes: int) -> NDArray[np.uint8]:
    return np.ctypeslib.as_array((ctypes.c_uint8 * n_bytes).from_address(address))


def _create_stream(undo: ExitStack) -> Any:
    stream = call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
    undo.callback(cu.cuStreamDestroy, stream)
    return stream


def _create_event(flags: Any, undo: ExitStack) -> Any:
    event = call(cu.cuEventCreate, flags)
    undo.callback(cu.cuEventDestroy, event)
    return event


class Stream:
    """The queue of a device's work.

    The driver may wait for the stream before it copies pageable memory. So small uploads go through a pinned outbox,
    which is a ring, and a small download through the inbox that follows it.
    """

    def __init__(self, undo: ExitStack) -> None:
        self.handle = _create_stream(undo)
        self._address = int(call(cu.cuMemAllocHost, _OUTBOX_BYTES + MAX_QUEUED_UPLOAD))
        undo.callback(cu.cuMemFreeHost, self._address)
        self._outbox = host_bytes(self._address, _OUTBOX_BYTES)
        self._inbox = host_bytes(self._address + _OUTBOX_BYTES, MAX_QUEUED_UPLOAD)
        self._has_arrived = _create_event(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING, undo)
        self._n_queued = self._n_sent = 0  # bytes of the ring since the start, with those that were skipped

    def upload(self, target: int, data: NDArray[np.uint8]) -> None:
        if len(data) > MAX_QUEUED_UPLOAD:
            source = data.ctypes.data  # the driver takes its own copy before it returns
        else:
            if (start := self._n_queued % _OUTBOX_BYTES) + len(data) > _OUTBOX_BYTES:
                self._n_queued, start = self._n_queued + _OUTBOX_BYTES - start, 0
            if self._n_queued + len(data) - self._n_sent > _OUTBOX_BYTES:
                self.wait()
            source = self._address + start
            self._outbox[start : start + len(data)] = data
            self._n_queued += len(data)
        call(cu.cuMemcpyHtoDAsync, target, source, len(data), self.handle)

    def download_later(self, source: int, data: NDArray[np.uint8]) -> Callable[[], object]:
        assert len(data) <= len(self._inbox)
        call(cu.cuMemcpyDtoHAsync, self._address + _OUTBOX_BYTES, source, len(data), self.handle)
        call(cu.cuEventRecord, self._has_arrived, self.handle)
        n_before = self._n_queued

        def collect() -> None:
            call(cu.cuEventSynchronize, self._has_arrived)
            self._n_sent = max(self._n_sent, n_before)
            data[:] = self._inbox[: len(data)]

        return collect

    def wait(self) -> None:
        call(cu.cuStreamSynchronize, self.handle)
        self._n_sent = self._n_queued

    def is_busy(self) -> bool:
        """Whether queued work has yet to finish. A failed stream is not busy, and the next wait reports why."""
        return bool(cu.cuStreamQuery(self.handle)[0] == cu.CUresult.CUDA_ERROR_NOT_READY)


class CopyStream:
    """A second stream, whose copies run beside the kernels of the main one. Events order the two."""

    def __init__(self, main: Stream, undo: ExitStack) -> None:
        self._main, self.handle = main.handle, _create_stream(undo)
        self._undo = undo.enter_context(ExitStack())
        self._fork = self._create_event()
        self._arrivals: dict[Region, Any] = defaultdict(self._create_event)

    def _create_event(self) -> Any:
        return _create_event(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING, self._undo)

    def _start(self, copy: Copy, arrival: Any) -> None:
        call(cu.cuEventRecord, self._fork, self._main)
        call(cu.cuStreamWaitEvent, self.handle, self._fork, 0)
        target, source = (region.address + copy.offset for region in (copy.target, copy.source))
        call(cu.cuMemcpyAsync, target, source, copy.n_bytes, self.handle)
        call(cu.cuEventRecord, arrival, self.handle)

    def issuer(self, step: Copy | Arrival) -> Callable[[], object]:
        if isinstance(step, Copy):
            return partial(self._start, step, self._arrivals[step.target])
        return partial(call, cu.cuStreamWaitEvent, self._main, self._arrivals[step.target], 0)


class EventStopwatch(Stopwatch):
    def __init__(self, stream: Stream, undo: ExitStack) -> None:
        self._stream = stream.handle
        self._events = [_create_event(cu.CUevent_flags.CU_EVENT_DEFAULT, undo) for _ in range(2)]

    def start(self) -> None:
        call(cu.cuEventRecord, self._events[0], self._stream)

    def stop(self) -> None:
        call(cu.cuEventRecord, self._events[1], self._stream)

    def seconds(self) -> float:
        return float(call(cu.cuEventElapsedTime, *self._events)) / 1000
