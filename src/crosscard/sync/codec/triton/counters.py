"""Counts of changes, which kernels add to on the card and the host reads."""

from collections.abc import Callable
from itertools import cycle

import torch

from crosscard.sync.device import Device, Event, reached

_RUN = 32
_APART = 4
"""Triton compiles for pointers that are multiples of 16 bytes."""


class Counter:
    """One count, and its way to the host."""

    def __init__(self, device: Device, on_card: torch.Tensor, on_host: torch.Tensor) -> None:
        self._device, self.on_card, self._on_host, self._array = device, on_card, on_host, on_host.numpy()
        self.fetched: Event = None

    def fetch(self) -> None:
        """Bring it down once the kernels launched so far have run, without holding up later ones."""
        with self._device.side_stream(self._device.record_event(), "counts"):
            self._on_host.copy_(self.on_card, non_blocking=True)
            self.fetched = self._device.record_event()

    def read(self, wait: Callable[[Event], None]) -> int:
        if not reached(self.fetched):
            wait(self.fetched)
        return int(self._array[0])


class Counters:
    """Gives counters that stand at 0. Each must be read before `_RUN` more are taken.

    Clearing one takes the host as long as a launch does, so a run of them is cleared at once.
    """

    def __init__(self, device: Device) -> None:
        self._runs = cycle([_run(device), _run(device)])
        self._clear: list[Counter] = []

    def take(self) -> Counter:
        if not self._clear:
            memory, counters = next(self._runs)
            memory.zero_()
            self._clear = list(counters)
        return self._clear.pop()


def _run(device: Device) -> tuple[torch.Tensor, list[Counter]]:
    on_card, on_host = (empty(_RUN * _APART, torch.int32) for empty in (device.empty, device.host_empty))
    pairs = zip(on_card.split(_APART), on_host.split(_APART), strict=True)
    return on_card, [Counter(device, *pair) for pair in pairs]
