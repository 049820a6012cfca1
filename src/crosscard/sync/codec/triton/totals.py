"""Block checksums that kernels leave on a card, and their totals."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from crosscard.sync.device import Device, Event
from crosscard.sync.format.checksum import Totals


class CardTotals:
    """A checksum for each block, on the card, added up there between the given bounds."""

    def __init__(self, bounds: Sequence[int] | NDArray[np.int64], device: Device) -> None:
        self._device = device
        self.sums = device.empty(int(bounds[-1]) + 1, torch.int64).zero_()
        ends = np.array(bounds, dtype=np.int64) - 1
        self._first = ends < 0
        self._ends = device.table(np.maximum(ends, 0))
        self._host = device.host_empty(len(bounds), torch.int64)
        self.done: Event = None

    def start(self) -> None:
        """Queue the totalling behind the kernels launched so far."""
        self._host.copy_(self.sums.cumsum(0).index_select(0, self._ends), non_blocking=True)
        self.done = self._device.record_event()

    def read(self, wait: Callable[[Event], None]) -> Totals:
        """The total between each bound and the next."""
        wait(self.done)
        return np.diff(np.where(self._first, 0, self._host.numpy())).view(np.uint64)
