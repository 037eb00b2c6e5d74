"""Time a card's variants within whole passes at its first start, and keep the choices in the cache folder."""

import hashlib
import json
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter

from ggtool import __version__, system
from ggtool.backends.gpu.backend import GpuBackend
from ggtool.backends.gpu.device import DeviceError
from ggtool.errors import GgtoolError
from ggtool.formats.output import whole_or_nothing

log = logging.getLogger(__name__)

_VERSION = 1  # of the file, and part of its name
_N_REPEATS = 5
_LEAST_GAIN = 0.005  # over the best so far, so that noise does not choose

Pass = Callable[[], bytes]  # runs to its end, and returns what it computed


def _path(backend: GpuBackend) -> Path:
    card = repr((backend.device.info.name, backend.device.info.driver, __version__)).encode()
    return system.cache_folder() / "kernels" / f"variants-{_VERSION}-{hashlib.sha256(card).hexdigest()[:16]}.json"


def _seconds(run: Pass) -> float:
    times = []
    for _ in range(_N_REPEATS):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def _choose(backend: GpuBackend, run: Pass, name: str, expected: bytes, best_seconds: float) -> float:
    """Returns the time of the pass with the best option."""
    chosen, best = backend.variants.chosen, 0
    for option in range(1, backend.variants.offered[name]):
        chosen[name] = option
        backend.forget_recordings()
        if run() != expected:
            raise DeviceError(
                f"{backend.description} computes wrongly: two variants of a kernel disagree ({name}); "
                "update its driver, or use --backend cpu"
            )
        if (seconds := _seconds(run)) < best_seconds * (1 - _LEAST_GAIN):
            best, best_seconds = option, seconds
    chosen[name] = best
    return best_seconds


def tune(backend: GpuBackend, passes: Sequence[Pass]) -> None:
    """Make every choice that those passes meet, one at a time, unless it was made on this card before."""
    variants, path = backend.variants, _path(backend)
    with suppress(OSError, ValueError):
        variants.chosen = TypeAdapter(dict[str, int]).validate_json(path.read_bytes())
    n_known = len(variants.chosen)
    for run in passes:
        variants.offered.clear()
        backend.forget_recordings()
        expected = run()
        if names := [name for name in variants.offered if name not in variants.chosen]:
            if len(variants.chosen) == n_known:
                log.info("timing kernel variants, once for this card and model shape")
            seconds = _seconds(run)
            for name in names:
                seconds = _choose(backend, run, name, expected, seconds)
    backend.forget_recordings()
    if len(variants.chosen) > n_known:
        data = json.dumps(variants.chosen, indent=1).encode()
        with suppress(OSError, GgtoolError):  # the cache only saves time
            path.parent.mkdir(parents=True, exist_ok=True)
            with whole_or_nothing(path, len(data), []) as file:
                file.write(data)
