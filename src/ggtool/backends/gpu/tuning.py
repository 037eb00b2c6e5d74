"""Time a card's variants within whole passes at its first start, and keep the choices in the cache folder."""

import logging
import timeit
from collections.abc import Callable, Sequence
from contextlib import suppress

from pydantic import TypeAdapter

from ggtool.backends.base import Pass
from ggtool.backends.gpu.device import DeviceInfo, FailedCheckError
from ggtool.backends.gpu.lowering.context import Variants
from ggtool.store.measurements import Measurement

log = logging.getLogger(__name__)

_N_REPEATS = 5
_LEAST_GAIN = 0.005  # an option must beat the best so far by this share, so that noise does not choose


def _seconds(run: Pass) -> float:
    return min(timeit.repeat(run, number=1, repeat=_N_REPEATS))


def _choose(
    variants: Variants, forget: Callable[[], None], run: Pass, name: str, expected: bytes, best_seconds: float
) -> float:
    """Choose the fastest option of one variant, and return the time of the pass with it."""
    chosen, best = variants.chosen, 0
    for option in range(1, variants.offered[name]):
        chosen[name] = option
        forget()
        if run() != expected:
            raise FailedCheckError(f"two variants of a kernel disagree ({name})")
        if (seconds := _seconds(run)) < best_seconds * (1 - _LEAST_GAIN):
            best, best_seconds = option, seconds
    chosen[name] = best
    return best_seconds


def tune(variants: Variants, device: DeviceInfo, forget: Callable[[], None], passes: Sequence[Pass]) -> None:
    """Make every choice that those passes meet, one at a time, unless it was made on this card before.

    `forget` drops the launches that were made for earlier choices.
    """
    measurement = Measurement("variants", (device.name, device.driver))
    with suppress(OSError, ValueError):
        variants.chosen = TypeAdapter(dict[str, int]).validate_json(measurement.path.read_bytes())
    n_known = len(variants.chosen)
    for run in passes:
        variants.offered.clear()
        forget()
        expected = run()
        if names := [name for name in variants.offered if name not in variants.chosen]:
            if len(variants.chosen) == n_known:
                log.info("timing kernel variants, once for this card and model shape")
            seconds = _seconds(run)
            for name in names:
                seconds = _choose(variants, forget, run, name, expected, seconds)
    forget()
    if len(variants.chosen) > n_known:
        measurement.keep(variants.chosen)
