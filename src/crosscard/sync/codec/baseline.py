"""Baselines: the last version, as an encoder sees it when it looks for changes."""

import sys
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Mapping
from functools import cached_property

import torch

from crosscard.sync.flat import Flat, as_tensor, flat
from crosscard.sync.format.image import BLOCK, Image


class Baseline(ABC):
    """What the receivers hold. Encoders ask for a run of blocks at a time, so it need not exist all at once."""

    exact = True
    """It is what was sent, so a checksum can follow from the changes alone. Otherwise that would hide its errors."""

    @abstractmethod
    def blocks(self, first: int, count: int) -> Flat:
        """The bytes of these blocks of the image, which lie in one run, on the encoder's device.

        The encoder overwrites them with what it sends. It may ask for a block again within the same run, and must
        then find what it wrote.
        """

    def run(self, block: int) -> tuple[int, bool]:
        """Where the run of whole entries that has `block` ends, and whether it is held. If not, it is sent whole."""
        return sys.maxsize, True

    def holds(self, image: Image, index: int) -> bool:
        return not image.sizes[index] or self.run(image.starts[index])[1]

    def entry(self, image: Image, index: int) -> torch.Tensor:
        """One tensor of the image, to send again after the stream that gave it has passed."""
        first, end = image.starts[index : index + 2]
        spec = image.entries[index]
        return as_tensor(self.blocks(first, end - first))[: spec.nbytes].view(spec.dtype).view(spec.shape)


class Snapshot(Baseline):
    """A copy of the whole image, in the bytes `data`."""

    def __init__(self, data: torch.Tensor) -> None:
        self._data = flat(data)

    def blocks(self, first: int, count: int) -> Flat:
        return self._data[first * BLOCK : (first + count) * BLOCK]


class SnapshotInParts(Baseline):
    """A copy of some runs of the image, or of all. `parts` has the bytes of each, in order, by its first block."""

    def __init__(self, parts: Mapping[int, torch.Tensor]) -> None:
        self._parts = list(parts.values())
        self._firsts = list(parts)
        self._ends = [first + len(data) // BLOCK for first, data in parts.items()]

    @cached_property
    def _flats(self) -> list[Flat]:
        return list(map(flat, self._parts))

    def blocks(self, first: int, count: int) -> Flat:
        number = bisect_right(self._firsts, first) - 1
        start = (first - self._firsts[number]) * BLOCK
        return self._flats[number][start : start + count * BLOCK]

    def run(self, block: int) -> tuple[int, bool]:
        after = bisect_right(self._firsts, block)
        if after and block < self._ends[after - 1]:
            return self._ends[after - 1], True
        return self._firsts[after] if after < len(self._firsts) else sys.maxsize, False
