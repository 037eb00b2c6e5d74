"""Matrices that stay in host memory, and cross the bus into scratch when their program is about to run."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ggtool.backends.gpu.device import ALIGNMENT, Device
from ggtool.backends.gpu.layouts import StoredMatrix
from ggtool.backends.gpu.lowering.products import to_fragments
from ggtool.rounding import round_up


@dataclass(eq=False)
class StreamedMatrices:
    """One program's streamed matrices. They lie side by side from the start of a region, and so take one upload.

    The host's copy is in pageable memory, because WSL2 pins so little.
    """

    matrices: list[StoredMatrix] = field(default_factory=list)
    _bytes: NDArray[np.uint8] = field(init=False)

    @property
    def n_bytes(self) -> int:
        return sum(round_up(matrix.n_bytes, ALIGNMENT) for matrix in self.matrices)

    def keep_on_host(self, device: Device) -> None:
        """Copy the matrices, which were just loaded, to the host in the order that the device's kernels read."""
        if unordered := [matrix for matrix in self.matrices if matrix.layout.in_fragments]:
            device.run_once(list(map(to_fragments, unordered)))
        self._bytes = np.empty(self.n_bytes, np.uint8)
        device.download(self.matrices[0].region, 0, self._bytes)

    def upload(self, device: Device) -> None:
        device.upload(self.matrices[0].region, 0, self._bytes)
