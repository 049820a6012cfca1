"""A baseline that takes no memory between versions: each tensor is computed again from its last recipe."""

from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from crosscard.sync.codec.baseline import Baseline
from crosscard.sync.codec.recipe import Recipe
from crosscard.sync.codec.tensor_bytes import stage
from crosscard.sync.device import Device
from crosscard.sync.flat import Flat, flat
from crosscard.sync.format.image import BLOCK, Image


class Recomputed(Baseline):
    """The entries of one version that need no snapshot. It holds one entry at a time, so each is a run of its own."""

    exact = False

    def __init__(
        self,
        image: Image,
        device: Device,
        recipes: Mapping[int, tuple[Recipe, Recipe]],
        unchanged: Collection[int],
        memo: dict[object, Any] | None = None,
    ) -> None:
        self.image, self.device = image, device
        self.recipes = recipes
        """For each entry that may have changed, in order, its last recipe and its new one. The two have one base."""
        self.unchanged = unchanged
        """The entries that are known to be as they were."""
        self.memo = {} if memo is None else memo
        """For what an encoder works out from the recipes. It lasts until one changes, or a tensor of one moves."""
        self._buffer: torch.Tensor | None = None
        self._loaded = -1

    def index_at(self, block: int) -> int:
        return bisect_right(self.image.starts, block) - 1

    def run(self, block: int) -> tuple[int, bool]:
        index = self.index_at(block)
        return self.image.starts[index + 1], index in self.recipes

    def blocks(self, first: int, count: int) -> Flat:
        index = self.index_at(first)
        if self._buffer is None:
            self._buffer = self.buffer()
        if index != self._loaded:
            self.write(self._buffer, index, self.recipes[index][0])
            self._loaded = index
        start = (first - self.image.starts[index]) * BLOCK
        return flat(self._buffer)[start : start + count * BLOCK]

    def buffer(self) -> torch.Tensor:
        """Room for any one of the entries."""
        starts = self.image.starts
        return self.device.empty(max((starts[index + 1] - starts[index] for index in self.recipes), default=1) * BLOCK)

    def write(self, buffer: torch.Tensor, index: int, recipe: Recipe) -> None:
        """Start `buffer` with the blocks that `recipe` gives an entry."""
        entry, size = self.image.entries[index], self.image.sizes[index]
        if recipe.terms and recipe.base.dtype == entry.dtype and recipe.base.device == buffer.device:
            recipe.tensor(out=buffer[:size].view(entry.dtype).view(entry.shape))
        else:
            stage(flat(buffer[:size]), recipe.tensor(), entry.dtype, 0)
        self.pad(buffer, index)

    def pad(self, buffer: torch.Tensor, index: int) -> None:
        size = self.image.sizes[index]
        if size % BLOCK:
            buffer[size : size + -size % BLOCK].zero_()

    def ranges(self, indices: Collection[int]) -> Iterator[range]:
        """The blocks of these entries, with neighbours joined."""
        first = end = 0
        for index in sorted(indices):
            if self.image.starts[index] != end:
                if first < end:
                    yield range(first, end)
                first = self.image.starts[index]
            end = self.image.starts[index + 1]
        if first < end:
            yield range(first, end)
