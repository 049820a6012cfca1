"""The image: a version laid out flat, as frames, the snapshot and the checksum all address it."""

from collections.abc import Sequence
from itertools import accumulate

import torch

from crosscard.sync.format.manifest import TensorSpec

BLOCK = 8192
"""Bytes. Each entry starts on a block, and the rest of its last block is zero."""
WORDS = BLOCK // 2
"""Deltas compare 16-bit words, whatever the dtype."""
LANES = BLOCK // 4
"""The checksum weighs 32-bit lanes."""


def blocks_in(nbytes: int) -> int:
    return -(-nbytes // BLOCK)


class Image:
    """An entry is one tensor in a dtype that a receiver wants. Tied tensors share their first name's entries."""

    def __init__(self, entries: Sequence[TensorSpec]) -> None:
        self.entries = list(entries)
        self.sizes = [entry.nbytes for entry in entries]
        self.starts = list(accumulate(map(blocks_in, self.sizes), initial=0))
        """Each entry's first block, then the number of blocks."""
        self.blocks = self.starts[-1]
        self.padded = self.blocks * BLOCK
        self.nbytes = sum(self.sizes)
        self.words = sum(-(-size // 2) for size in self.sizes)
        self.indices: dict[str, list[int]] = {}
        for index, entry in enumerate(entries):
            self.indices.setdefault(entry.name, []).append(index)

    def view(self, flat: torch.Tensor, index: int) -> torch.Tensor:
        """Entry `index` within the bytes of a whole image."""
        start, entry = self.starts[index] * BLOCK, self.entries[index]
        return flat[start : start + self.sizes[index]].view(entry.dtype).view(entry.shape)
