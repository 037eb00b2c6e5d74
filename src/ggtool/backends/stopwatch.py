"""The time that programs take, by the host's clock. A device that queues them has its own."""

import time


class Stopwatch:
    """Times the programs that run between `start` and `stop`. Ask for `seconds` once they have been waited for."""

    _started = _stopped = 0.0

    def start(self) -> None:
        self._started = time.perf_counter()

    def stop(self) -> None:
        self._stopped = time.perf_counter()

    def seconds(self) -> float:
        return self._stopped - self._started
