"""The q8_0 ring of a coarse cache's latest positions: where its edge is, and that each kernel set keeps to it."""

import numpy as np
import pytest
from support.attention import Layer
from support.backends import every_fast_backend, on_every_kernel_set, open_backend, relative_error, same_bits

from ggtool.backends.gpu.lowering import attention as gpu_attention
from ggtool.backends.recent_ring import recent_start
from ggtool.formats.tensors import F16, Q3_0, Q4_0, Q8_0


def store(layer, positions, slot=0):
    for start in positions[::64]:
        layer.feed(range(start, min(start + 64, positions.stop)), slot, store_only=True)


def test_a_query_reads_from_128_to_191_earlier_positions_from_the_ring():
    assert [recent_start(p) for p in (0, 127, 191, 192, 255, 256, 262_143)] == [0, 0, 0, 64, 64, 128, 261_952]


def test_the_reference_is_a_q8_0_cache_until_the_edge_moves():
    def attend(kind, **ring):
        layer = Layer(open_backend("reference"), (kind, kind), 200, 2, 1, **ring)
        store(layer, range(190))
        return layer.feed(range(190, 194))

    mixed, fine, coarse = attend(Q4_0, ahead=64), attend(Q8_0), attend(Q4_0)
    assert same_bits(mixed[:2], fine[:2])
    assert 0.01 < relative_error(mixed[2:], fine[2:]) < relative_error(coarse[2:], fine[2:])


# The tolerance is that of a q8_0 cache. An edge that is one tile off costs over 4%.
@pytest.mark.parametrize(
    ("types", "n_heads", "n_kv_heads", "size"),
    [((Q4_0, Q4_0), 6, 2, 64), ((Q3_0, Q3_0), 6, 1, 256), ((F16, Q4_0), 6, 1, 256)],
)
@every_fast_backend
def test_it_matches_the_reference_across_an_edge_and_after_it_wraps(name, types, n_heads, n_kv_heads, size):
    def attend(backend):
        layer = Layer(backend, types, 300, n_heads, n_kv_heads, size, ahead=64)  # so it has 256 cells
        store(layer, range(189), slot=1)
        first = layer.feed(range(189, 195), 1)
        store(layer, range(195, 254), slot=1)
        return np.vstack([first, layer.feed(range(254, 260), 1)])

    found, expected = on_every_kernel_set(name, attend), attend(open_backend("reference"))
    assert max(map(relative_error, found, expected)) < 0.02


@pytest.mark.parametrize("first", [170, 490], ids=["at the first edge", "after a wrap"])
@every_fast_backend
def test_widths_tiers_neighbours_and_rejected_drafts_change_no_bit(name, first, monkeypatch):
    monkeypatch.setattr(gpu_attention, "MAX_ROWS_TO_SPLIT", 32)  # 40 rows are then wide, and 20 take turns
    rows = range(first, first + 40)

    def attend(width, **cache):
        layer, outputs = Layer(open_backend(name), (Q4_0, Q4_0), 600, ahead=64, **cache), []
        store(layer, range(first), slot=1)
        for start in rows[::width]:
            if width > 1:  # rejected drafts reach as far as the ring allows
                layer.feed(range(start, start + 64), 1, poison=True, store_only=True)
            outputs.append(layer.feed([0, *range(start, start + width)], [0] + [1] * width)[1:])
        return np.vstack(outputs)

    whole = attend(40)
    assert np.isfinite(whole).all()
    assert same_bits(attend(1), whole) and same_bits(attend(20, vram_cells=48), whole)
