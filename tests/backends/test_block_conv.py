"""DFlash2's convolution, and copies into part of a row."""

import numpy as np
from support.backends import count, every_fast_backend, on_every_kernel_set, open_backend

from ggtool.backends import ops


@every_fast_backend
def test_blocks_of_several_slots_match_the_reference(name):
    def convolve(b):
        rng, n_rows, slots = np.random.default_rng(0), count(b, 7), np.array([2, 2, 2, 2, 0, 1, 1, 1], np.int32)
        x, base, extra = (b.constant(rng.standard_normal(s, np.float32)) for s in ((8, 300), (2, 3, 300), (8, 90)))
        mixed, wide = b.buffer((8, 300)), b.buffer((8, 700))
        sides = [ops.BlockConv(n_rows, b.constant(slots), x, base, extra, side, mixed, bool(side)) for side in (0, 1)]
        program = b.compile([*sides, ops.CopyRows(n_rows, mixed, None, wide, None, column=350)])
        b.load()
        program()
        return b.read(wide, 8)

    found = on_every_kernel_set(name, convolve)
    np.testing.assert_allclose(found, convolve(open_backend("reference")), atol=1e-5)
    assert np.count_nonzero(found) == np.count_nonzero(found[:7, 350:650]) == 7 * 300
