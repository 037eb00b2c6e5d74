"""A trial of every copy that will touch a cache whose tiers share one range of addresses.

cuda.h does not say which copies accept host pages that are mapped so, and a driver may refuse some. No copy crosses
from one tier into the other, since extents and staging split at the boundary.
"""

import numpy as np
from numpy.typing import NDArray

from ggtool.backends.gpu.arguments import Region
from ggtool.backends.gpu.device import MAX_QUEUED_UPLOAD, Arrival, Copy, Device, DeviceError, Tiers


def _expect(device: Device, region: Region, data: NDArray[np.uint8], copy: str) -> None:
    device.download(region, 0, found := ~data)
    if not np.array_equal(found, data):
        raise DeviceError(f"{copy} did not deliver its bytes")


def probe_copies(device: Device, tiers: Tiers) -> None:
    """Raise DeviceError unless uploads, downloads and staging all work. The memory is left zeroed."""
    assert tiers.staging is not None
    noise = np.random.default_rng(0).integers(256, size=2 * MAX_QUEUED_UPLOAD, dtype=np.uint8)
    # A large upload comes from pageable memory, and a small one from pinned.
    for data in (noise, ~noise[:MAX_QUEUED_UPLOAD], np.zeros_like(noise)):
        for region, part in ((tiers.fast, data[: tiers.used_bytes]), (tiers.slow, data)):
            if len(part):
                device.upload(region, 0, part)
                _expect(device, region, part, "an upload or a download")
        staged = data[: tiers.staging.n_bytes]
        device.run_once([Copy(tiers.slow, tiers.staging, 0, len(staged)), Arrival(tiers.staging)])
        _expect(device, tiers.staging, staged, "a staging copy")
