"""The KV cache and attention: each kernel set against the reference."""

import numpy as np
import pytest
from support.attention import Layer
from support.backends import (
    BACKENDS,
    GPUS,
    device_of,
    every_fast_backend,
    on_every_kernel_set,
    open_backend,
    relative_error,
    same_bits,
)

from ggtool.backends.gpu.lowering import attention as gpu_attention
from ggtool.formats.tensors import F16, F32, Q3_0, Q4_0, Q8_0


# Floats differ by rounding. With quantized keys the CPU also rounds queries to int8, and matrix
# instructions round every operand to F16.
@pytest.mark.parametrize(
    ("types", "n_heads", "n_kv_heads", "size", "gated", "tolerance"),
    [
        ((F32, F32), 6, 1, 64, True, 2e-6),
        ((F16, F16), 13, 1, 64, True, 2e-3),
        ((Q8_0, Q8_0), 2, 2, 64, False, 0.02),
        ((Q4_0, Q4_0), 6, 2, 64, True, 0.02),
        ((Q4_0, Q8_0), 2, 2, 96, False, 0.02),
        ((F16, Q4_0), 6, 1, 256, True, 2e-3),
        ((Q4_0, Q8_0), 6, 1, 256, True, 0.02),
        ((Q8_0, F16), 4, 2, 128, False, 0.02),
        ((Q3_0, Q3_0), 6, 1, 256, True, 0.02),
        ((Q3_0, Q3_0), 3, 3, 128, False, 0.02),
        ((Q3_0, Q3_0), 2, 2, 96, False, 0.02),
        ((Q3_0, Q4_0), 6, 2, 64, True, 0.02),
        ((F16, Q3_0), 2, 2, 128, False, 2e-3),
    ],
)
@every_fast_backend
def test_attention_matches_the_reference(name, types, tolerance, n_heads, n_kv_heads, size, gated):
    def attend(backend):
        layer = Layer(backend, types, 275, n_heads, n_kv_heads, size, gated)
        layer.feed(range(20, 250), store_only=True)
        return np.vstack([layer.feed(range(20)), layer.feed(range(250, 275))])

    assert relative_error(on_every_kernel_set(name, attend), attend(open_backend("reference"))) < tolerance


@every_fast_backend
def test_a_head_size_that_is_no_multiple_of_a_vector(name):
    def attend(backend):
        return Layer(backend, (F32, F32), 40, size=20).feed(range(40))

    assert relative_error(on_every_kernel_set(name, attend), attend(open_backend("reference"))) < 2e-6


@every_fast_backend
def test_deep_rows_have_the_same_bits_split_or_whole(name, monkeypatch):
    """Splits widen past 4,096, or on OpenCL past 8,192. Only a narrow batch shares them among threads."""
    monkeypatch.setattr(gpu_attention, "MAX_ROWS_TO_SPLIT", 32)  # 20 rows then take turns with the scratch
    layer, reference = (Layer(open_backend(each), (F16, F16), 8540, 2, 1) for each in (name, "reference"))
    for start in range(0, 8500, 250):
        layer.feed(range(start, start + 250), store_only=True)
        reference.feed(range(start, start + 250), store_only=True)
    whole = layer.feed(range(8500, 8540))
    assert relative_error(whole, reference.feed(range(8500, 8540))) < 2e-3
    for width in (1, 5, 20):
        assert same_bits(layer.feed(range(8540 - width, 8540)), whole[-width:])


@pytest.mark.parametrize("kind", [F16, Q8_0, Q4_0, Q3_0], ids=lambda kind: kind.name)
@every_fast_backend
def test_stale_rows_and_other_slots_never_reach_a_sum(name, kind):
    def attend(backend):
        clean = Layer(backend, (kind, kind), 80).feed(range(21))
        layer = Layer(backend, (kind, kind), 80)
        layer.feed([*range(80), *range(80)], [0] * 80 + [1] * 80, poison=True)
        mixed = layer.feed([*range(3), *range(21)], [0] * 3 + [1] * 21)
        assert same_bits(mixed, np.vstack([clean[:3], clean]))
        return clean

    assert np.isfinite(on_every_kernel_set(name, attend)).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_rotation_spreads_an_outlier_in_a_q4_0_cache(backend):
    def attend(kind):
        layer = Layer(open_backend(backend if kind == Q4_0 else "reference"), (F16, kind), 8, size=256)
        layer.inputs[2][:, ::32] += 20
        return layer.feed(range(1)).reshape(-1, 32)[:, 1:]

    # Unrotated, a step would be 2.5 and the ordinary columns would lose 70%.
    assert relative_error(attend(Q4_0), attend(F32)) < 0.5


@every_fast_backend
@pytest.mark.parametrize("vram_cells", [0, 37, 48])
def test_tiers_change_no_bit(name, vram_cells):
    def attend(backend, **cache):
        layer = Layer(backend, (Q8_0, Q8_0), 300, **cache)
        steps = [(range(35), 1), (range(35, 39), 1), (range(60), 0), (range(39, 150), 1), ([60, 150], [0, 1])]
        return np.vstack([layer.feed(*step) for step in steps])

    assert same_bits(attend(open_backend(name), vram_cells=vram_cells), attend(open_backend(name)))


@every_fast_backend
def test_a_window_in_a_ring_matches_the_reference_at_any_width(name):
    def attend(backend, width):
        layer = Layer(backend, (F16, F16), 1200, 2, 1, window=200, n_cells=384)
        for start in range(0, 1080, 40):
            layer.feed(range(start, start + 40), store_only=True, poison=start < 880)
        # The window's start moves from 881 to 920 within these rows, across the edge of a chunk.
        return np.vstack([layer.feed(range(start, start + width)) for start in range(1080, 1120, width)])

    whole = on_every_kernel_set(name, lambda backend: attend(backend, 40))
    assert relative_error(whole, attend(open_backend("reference"), 40)) < 2e-3
    assert all(same_bits(attend(open_backend(name), width), whole) for width in (1, 10))


@every_fast_backend
@pytest.mark.parametrize("window", [0, 20])
def test_a_block_sees_its_later_rows_across_a_split(name, window):
    def attend(backend, block=259):
        layer = Layer(backend, (F16, F16), 300, 2, 1, block=block, window=window)
        layer.feed(range(250), store_only=True)
        return layer.feed(range(250, 260))

    expected = attend(open_backend("reference"))
    assert relative_error(on_every_kernel_set(name, attend), expected) < 2e-3
    assert relative_error(attend(open_backend("reference"), block=0), expected) > 0.05


def test_the_last_position_of_the_longest_window_with_its_tail_on_disk():
    def attend(**cache):
        layer = Layer(open_backend("cpu"), (F16, F16), 262_144, 1, 1, 32, **cache)
        for start in range(0, 262_144, 256):
            layer.feed(range(start, start + 256), store_only=True)
        return layer.feed([262_143]), layer.backend.ledger["slow_kv"]

    (tiered, disk_bytes), (flat, _) = attend(vram_cells=256), attend()
    assert np.isfinite(flat).all() and same_bits(tiered, flat)
    assert disk_bytes == 2 * (262_144 - 256) * 128


@pytest.mark.parametrize("name", GPUS)
def test_a_deep_prefill_is_cut_into_short_launches_with_the_same_bits(name, monkeypatch):
    def attend():
        layer = Layer(open_backend(name), (F16, F16), 700)
        for start in (0, 220, 440):
            layer.feed(range(start, start + 220), store_only=True)
        return layer.feed(range(660, 700))

    monkeypatch.setattr(gpu_attention, "MAX_ROWS_TO_SPLIT", 32)
    whole, device, bound = attend(), device_of(name), []
    bind = device.bind
    monkeypatch.setattr(device, "bind", lambda steps: bound.append(len(steps)) or bind(steps))
    monkeypatch.setattr(gpu_attention, "MAX_LAUNCH_WORK", 64 * 256 * 6 * 2 * 64 * (1 if name == "cuda" else 8))
    assert same_bits(attend(), whole)
    assert bound[-1] == 3 + 1  # 700 positions in runs of 256, and the finish
