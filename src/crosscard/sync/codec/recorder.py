"""A sink that keeps its frames, for trying and timing a codec within one process."""

import torch

from crosscard.link.waiting import Waiter
from crosscard.sync.device import Device, Event, reached
from crosscard.sync.format.frames import SLOT_BYTES
from crosscard.sync.messages import Frame


class Recorder:
    """A sink with as many slots as are asked for, and no receiver."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.buffers: list[torch.Tensor] = []
        self.frames: list[tuple[Frame, torch.Tensor]] = []
        self._used = 0

    def clear(self) -> None:
        self.frames, self._used = [], 0

    def acquire(self) -> int:
        if self._used == len(self.buffers):
            self.buffers.append(self._device.empty(SLOT_BYTES))
        self._used += 1
        return self._used - 1

    def give_back(self, slot: int) -> None:
        pass

    def ship(self, frame: Frame, encoded: Event) -> None:
        self.frames.append((frame, self.buffers[frame.slot][: frame.size]))

    def wait(self, event: Event) -> None:
        Waiter(60).until(lambda: reached(event), f"a trial of the kernels on {self._device.where}")
