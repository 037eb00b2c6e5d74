"""How CUDA's attention kernel uses shared memory, so that as many groups are resident as its registers allow."""

from dataclasses import dataclass
from functools import cache

from ggtool.backends.gpu.device import DeviceInfo
from ggtool.backends.gpu.layouts import head_bytes
from ggtool.backends.ops import KvShape
from ggtool.rounding import round_up

QUERY_BYTES = 20  # a `Query` in `kernels/attention.h`
_EXCHANGE_BYTES = 144
_FRAGMENT_BYTES = 512
_POSITIONS = 64
# These two are by tiles of 8 queries: the groups that the registers hold, and the fragments that they have room for.
_RESIDENT_GROUPS = {1: 4, 3: 3, 6: 2}
_MAX_HELD_FRAGMENTS = {1: 0, 3: 4, 6: 2}


@dataclass(frozen=True)
class AttentionMemory:
    """One form of `Staged` in `kernels/cuda/attention.cu`. All forms give the same bits."""

    shape: KvShape
    n_tiles: int
    is_pipelined: bool
    n_held_fragments: int

    @property
    def n_bytes(self) -> int:
        shape = self.shape
        strides = [round_up(head_bytes(kind, shape), 16) | 16 for kind in (shape.key_type, shape.value_type)]
        cell_bytes = _POSITIONS * (sum(strides) if self.is_pipelined else max(strides))
        query_bytes = 8 * self.n_tiles * (2 * shape.head_size + _EXCHANGE_BYTES + QUERY_BYTES)
        return cell_bytes + query_bytes - _FRAGMENT_BYTES * self.n_held_fragments

    @property
    def macros(self) -> dict[str, int]:
        return {
            "TILES": self.n_tiles,
            "RESIDENT_GROUPS": _RESIDENT_GROUPS[self.n_tiles],
            "IS_PIPELINED": int(self.is_pipelined),
            "HELD_FRAGMENTS": self.n_held_fragments,
        }

    def count_resident(self, device: DeviceInfo) -> int:
        """Return how many groups a multiprocessor holds. Its shared memory is what the largest group costs."""
        reserved = 1024 if device.arch >= 80 else 0  # the driver adds this to each group
        n_fitting = (device.shared_bytes + reserved) // round_up(self.n_bytes + reserved, 128)
        return min(n_fitting, _RESIDENT_GROUPS[self.n_tiles])


def _fullest(shape: KvShape, n_tiles: int, device: DeviceInfo) -> AttentionMemory:
    """Return the form with the most resident groups. Among equals, it is pipelined and holds the fewest fragments."""
    if device.arch < 80:  # Turing has no copies that run beside the arithmetic
        return AttentionMemory(shape, n_tiles, False, 0)
    held = range(_MAX_HELD_FRAGMENTS[n_tiles] + 1)
    forms = (AttentionMemory(shape, n_tiles, is_pipelined, n) for is_pipelined in (True, False) for n in held)
    return max(forms, key=lambda form: form.count_resident(device))


@cache
def _fitting_forms(shape: KvShape, device: DeviceInfo) -> list[AttentionMemory]:
    smallest, *larger = (_fullest(shape, n_tiles, device) for n_tiles in _RESIDENT_GROUPS)
    return [smallest, *(form for form in larger if form.count_resident(device))]


def attention_memory(shape: KvShape, n_queries: int, device: DeviceInfo) -> AttentionMemory:
    """Return the form with the fewest tiles that hold that many queries, or else with the most that fit the device."""
    forms = _fitting_forms(shape, device)
    return next((form for form in forms if 8 * form.n_tiles >= n_queries), forms[-1])
