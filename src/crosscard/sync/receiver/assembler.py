"""Rebuilds whole tensors from dense frames, for a target that loads them itself."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch

from crosscard.errors import ProtocolError
from crosscard.sync.device import Device
from crosscard.sync.flat import copy, flat
from crosscard.sync.format.checksum import block_keys, block_sums
from crosscard.sync.format.image import BLOCK, Image
from crosscard.sync.messages import Frame, Holding

_DENSE_REASON = "a receiver's loader transforms the weights, so they cannot be patched in place"


class Assembler:
    """Joins the dense frames into tensors, and sums them."""

    def __init__(self, image: Image, indices: Mapping[str, int], device: Device, checksum: bool) -> None:
        self._image, self._device, self._checksum = image, device, checksum
        self._names: dict[int, list[str]] = defaultdict(list)
        for name, index in indices.items():
            self._names[index].append(name)
        held = [index for index in sorted(self._names) if image.sizes[index]]
        self._numbers = {index: number for number, index in enumerate(held)}
        regions = [(index, image.sizes[index], (image.starts[index] * BLOCK, image.sizes[index])) for index in held]
        self.holding = Holding(list(regions), "transfer", _DENSE_REASON, aliased=False, whole=[held])
        self._keys = block_keys(image.blocks)
        self.totals = np.zeros(len(held), np.uint64)
        self._data: torch.Tensor | None = None

    def tensors(self, frames: Iterable[tuple[Frame, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        """Each tensor in memory of its own, as a loader may keep it after the frame's slot is reused."""
        for index in self._names.keys() - self._numbers.keys():
            yield from self._named(index, self._device.empty(0))
        for frame, payload in frames:
            yield from self.take(frame, payload)

    def take(self, frame: Frame, payload: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors that this frame completes."""
        if frame.kind != "dense":
            raise ProtocolError("A delta came for weights that must be loaded. The next sync will be dense.")
        image, block, end = self._image, frame.first, frame.first + frame.blocks
        while block < end:
            index = bisect_right(image.starts, block) - 1
            first, after = image.starts[index : index + 2]
            stop = min(after, end)
            if (number := self._numbers.get(index)) is not None:
                if block == first:
                    self._data, self.totals[number] = self._device.empty((after - first) * BLOCK), 0
                if self._data is None or len(self._data) != (after - first) * BLOCK:
                    raise ProtocolError(f"The frames of {image.entries[index].name!r} came out of order.")
                part = flat(self._data)[(block - first) * BLOCK : (stop - first) * BLOCK]
                copy(part, flat(payload)[(block - frame.first) * BLOCK :][: len(part)])
                if self._checksum:
                    self.totals[number : number + 1] += block_sums(part) @ self._keys[block:stop]
                if stop == after:
                    yield from self._named(index, self._data)
                    self._data = None
            block = stop

    def _named(self, index: int, data: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        entry = self._image.entries[index]
        for name in self._names[index]:
            yield name, data[: entry.nbytes].view(entry.dtype).view(entry.shape)
