"""Where a version's frames wait while the weights are still in use."""

import contextlib

import torch

from crosscard.errors import ProtocolError
from crosscard.sync.device import Device
from crosscard.sync.format.image import Image
from crosscard.sync.format.staging import stage_limit, staged_size
from crosscard.sync.host_memory import available_host_memory
from crosscard.sync.messages import Frame

_SHARE_OF_FREE = 4
"""A server has given most of its card to its cache, and needs some of the rest for its largest batches."""
_SLACK = 1 << 20


def spare_memory(device: Device) -> int:
    """The most bytes that a receiver takes for one purpose."""
    free = device.free_memory() if device.is_card else available_host_memory()
    return min(stage_limit(), free // _SHARE_OF_FREE)


class StagingArea:
    """One allocation on the receiver's device, which is empty if the device refuses it."""

    def __init__(self, image: Image, device: Device) -> None:
        self._memory = device.empty(0)
        size = min(image.padded + _SLACK, spare_memory(device))
        with contextlib.suppress(RuntimeError):  # only CUDA's allocator raises something more specific
            self._memory = device.empty(size)
        self.size = len(self._memory)
        self._used = 0
        self._frames: list[tuple[Frame, torch.Tensor]] = []

    def place(self, frame: Frame) -> torch.Tensor:
        """The memory for the next frame's payload."""
        start, self._used = self._used, self._used + staged_size(frame)
        if self._used > self.size:
            raise ProtocolError(f"The sender staged more than the {self.size:,} bytes that this receiver offered.")
        self._frames.append((frame, self._memory[start : start + frame.size]))
        return self._frames[-1][1]

    def take(self) -> list[tuple[Frame, torch.Tensor]]:
        """The frames in their order, valid until the next `place`."""
        frames, self._frames, self._used = self._frames, [], 0
        return frames
