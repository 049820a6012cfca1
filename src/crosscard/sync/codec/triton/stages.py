"""Buffers on a card for tensors that the kernels cannot read where they are, or not for long enough."""

from collections import deque
from collections.abc import Iterable, Iterator

import torch

from crosscard.sync.codec.tensor_bytes import stage
from crosscard.sync.device import Device
from crosscard.sync.format.image import BLOCK, Image, blocks_in

_FLOAT4 = torch.float4_e2m1fn_x2  # which torch 2.9 cannot copy_


class Stages:
    """One or two buffers of one size. Tensors are copied to the first."""

    def __init__(self, image: Image, device: Device) -> None:
        self._image, self._device = image, device
        self.buffers: deque[torch.Tensor] = deque()
        self._views: dict[tuple[int, int, int], torch.Tensor] = {}

    def take(self, count: int, blocks: int) -> None:
        while len(self.buffers) < count:
            self.buffers.append(self._device.empty(min(blocks, self._image.blocks) * BLOCK))

    def free(self) -> None:
        self.buffers.clear()
        self._views.clear()

    def fill(self, entries: Iterable[tuple[int, torch.Tensor]]) -> Iterator[tuple[int, int, torch.Tensor]]:
        """Copy tensors as they come. Yields a buffer, after its first block and count, when full or out of order."""
        starts, room = self._image.starts, len(self.buffers[0]) // BLOCK
        first = filled = 0
        for index, tensor in entries:
            block, end = starts[index : index + 2]
            while block < end:
                if filled and (first + filled != block or filled == room):
                    yield first, filled, self.buffers[0]
                    self.buffers.rotate()
                    filled = 0
                first = first if filled else block
                blocks = min(end - block, room - filled)
                self.copy(index, tensor, filled * BLOCK, (block - starts[index]) * BLOCK, blocks)
                filled += blocks
                block += blocks
            del tensor  # the stream may need this memory for its next tensor
        if filled:
            yield first, filled, self.buffers[0]

    def copy(self, index: int, tensor: torch.Tensor, at: int, start: int, blocks: int) -> None:
        """Put an entry's blocks, from its byte `start` on, at byte `at` of the first buffer."""
        entry, size, buffer = self._image.entries[index], self._image.sizes[index], self.buffers[0]
        if blocks < blocks_in(size) or size % 16 or not tensor.is_contiguous() or entry.dtype == _FLOAT4:
            end = min(blocks * BLOCK, -(-(size - start) // 16) * 16)
            stage(buffer[at : at + end], tensor, entry.dtype, start)
            return
        # Making a view costs as much as launching the copy, and a stream repeats its order.
        key = index, at, id(buffer)
        if key not in self._views:
            if len(self._views) > 4 * len(self._image.entries):
                self._views.clear()
            with torch.inference_mode(False):
                self._views[key] = buffer[at : at + size].view(entry.dtype).view(entry.shape)
        self._views[key].copy_(tensor.detach())
