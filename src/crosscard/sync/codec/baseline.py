"""Baselines: the last version, as an encoder sees it when it looks for changes."""

from abc import ABC, abstractmethod

import torch

from crosscard.sync.flat import Flat, as_tensor, flat
from crosscard.sync.format.image import BLOCK, Image


class Baseline(ABC):
    """What the receivers hold. Encoders ask for a run of blocks at a time, so it need not exist all at once."""

    @abstractmethod
    def blocks(self, first: int, count: int) -> Flat:
        """The bytes of these blocks of the image, on the encoder's device.

        The encoder overwrites them with what it sends. It may ask for a block again within the same version, and
        must then find what it wrote.
        """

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
