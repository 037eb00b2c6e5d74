"""A CUDA stream, with uploads that do not wait, and a stopwatch that runs on the device."""

import ctypes
from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray

from ggtool.backends.cuda.driver import call, cu
from ggtool.backends.gpu.device import MAX_QUEUED_UPLOAD
from ggtool.backends.stopwatch import Stopwatch

_OUTBOX_BYTES = 4 * MAX_QUEUED_UPLOAD


class Stream:
    """The driver may wait for the stream before it copies pageable memory. So small uploads go through a pinned
    outbox, which is filled from its start again after each wait."""

    def __init__(self, undo: ExitStack) -> None:
        self.handle = call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        undo.callback(cu.cuStreamDestroy, self.handle)
        self._address = int(call(cu.cuMemAllocHost, _OUTBOX_BYTES))
        undo.callback(cu.cuMemFreeHost, self._address)
        self._outbox = np.ctypeslib.as_array((ctypes.c_uint8 * _OUTBOX_BYTES).from_address(self._address))
        self._n_used = 0

    def upload(self, target: int, data: NDArray[np.uint8]) -> None:
        if len(data) > MAX_QUEUED_UPLOAD:
            source = data.ctypes.data  # the driver takes its own copy before it returns
        else:
            if self._n_used + len(data) > _OUTBOX_BYTES:
                self.wait()
            source = self._address + self._n_used
            self._outbox[self._n_used : self._n_used + len(data)] = data
            self._n_used += len(data)
        call(cu.cuMemcpyHtoDAsync, target, source, len(data), self.handle)

    def wait(self) -> None:
        call(cu.cuStreamSynchronize, self.handle)
        self._n_used = 0


class EventStopwatch(Stopwatch):
    def __init__(self, stream: Stream, undo: ExitStack) -> None:
        self._stream, self._events = stream.handle, []
        for _ in range(2):
            self._events.append(call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DEFAULT))
            undo.callback(cu.cuEventDestroy, self._events[-1])

    def start(self) -> None:
        call(cu.cuEventRecord, self._events[0], self._stream)

    def stop(self) -> None:
        call(cu.cuEventRecord, self._events[1], self._stream)

    def seconds(self) -> float:
        return float(call(cu.cuEventElapsedTime, *self._events)) / 1000
