"""The writer for the CPU, and the kernels' reference. On a card with no working kernels, it takes dense frames."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from crosscard.sync.checksum import Totals, block_sums, span_totals
from crosscard.sync.codec.base import Writer
from crosscard.sync.codec.placed import Placed, holding_of, sum_bounds
from crosscard.sync.codec.staging import INTEGERS, copy
from crosscard.sync.codec.torch_encoder import STEP
from crosscard.sync.device import Device, Mark
from crosscard.sync.frames import Changes, read_changes
from crosscard.sync.image import BLOCK, Image
from crosscard.sync.messages import Frame
from crosscard.sync.region import Region


class TorchWriter(Writer):
    def __init__(self, image: Image, regions: Sequence[Placed], device: Device, dense_reason: str | None) -> None:
        self._image, self._regions, self._device = image, regions, device
        self.holding = holding_of(regions, dense_reason)
        self._entries = [placed.entry for placed in regions]
        self._bounds = sum_bounds(regions)
        self._sums = np.zeros(self._bounds[-1], np.uint64)
        self._scratch = device.empty(STEP * BLOCK)

    def write(self, frame: Frame, payload: torch.Tensor, measure: bool) -> None:
        changes = None if frame.kind == "dense" else read_changes(payload.numpy(), frame.blocks)
        origin = frame.first * BLOCK
        for number, low, high in self._steps(frame.first, frame.blocks):
            placed = self._regions[number]
            if changes is None:
                for part in placed.region.within(low, high):
                    source, destination = _views(part, payload, origin, placed.memory)
                    copy(destination, source)
            else:
                _apply(placed, changes, origin, low, high, xor=frame.kind == "xor")
            if measure:
                self._measure(number, low, high)

    def measure(self, first: int, blocks: int) -> None:
        for step in self._steps(first, blocks):
            self._measure(*step)

    def totals(self, wait: Callable[[Mark], None]) -> Totals:
        wait(self._device.mark())
        return span_totals(self._sums, self._bounds)

    def _steps(self, first: int, blocks: int) -> Iterator[tuple[int, int, int]]:
        """Each region in these blocks, a step at a time: its number, and a range of whole blocks in bytes."""
        entry = bisect_right(self._image.starts, first) - 1
        after = bisect_left(self._image.starts, first + blocks)
        for number in range(bisect_left(self._entries, entry), bisect_left(self._entries, after)):
            held = self._regions[number].blocks
            end = min(held.stop, first + blocks)
            for block in range(max(held.start, first), end, STEP):
                yield number, block * BLOCK, min(block + STEP, end) * BLOCK

    def _measure(self, number: int, low: int, high: int) -> None:
        placed = self._regions[number]
        parts = list(placed.region.within(low, high))
        if parts and parts[0].run == high - low and parts[0].base % 4 == 0:
            data = placed.memory[parts[0].base :][: high - low]
        else:
            data = self._scratch[: high - low]
            data.zero_()  # what the region leaves out adds nothing to a sum
            for part in parts:
                copy(*_views(part, data, low, placed.memory))
        at = self._bounds[number] + low // BLOCK - placed.blocks.start
        self._sums[at : at + len(data) // BLOCK] = block_sums(data, low // BLOCK)


def _views(part: Region, flat: torch.Tensor, origin: int, memory: torch.Tensor) -> tuple[torch.Tensor, ...]:
    unit = part.unit
    whole = memory[: len(memory) - len(memory) % unit]
    return part.views(flat.view(INTEGERS[unit]), origin, whole.view(INTEGERS[unit]), unit)


def _apply(placed: Placed, changes: Changes, origin: int, low: int, high: int, xor: bool) -> None:
    region, memory = placed.region, placed.memory.numpy()
    edges = [(max(low, region.offset) - origin) // 2, (min(high, region.end) - origin + 1) // 2]
    part = slice(*np.searchsorted(changes[0], np.array(edges, dtype=np.int32)))
    words, values = changes[0][part].astype(np.int64), changes[1][part]
    if region.unit == 1:  # a word's two bytes may lie apart
        for half in (0, 1):
            places, inside = region.locate(origin + 2 * words + half)
            _store(memory, places[inside], values.view(np.uint8)[half::2][inside], xor)
        return
    if region.dims:
        places, inside = region.locate(origin + 2 * words)
        words, values = places[inside] >> 1, values[inside]
    else:
        words += (origin - region.offset + region.base) // 2
    _store(memory[: len(memory) & ~1].view(np.uint16), words, values, xor)


def _store(
    memory: NDArray[np.unsignedinteger], places: NDArray[np.int64], values: NDArray[np.unsignedinteger], xor: bool
) -> None:
    memory[places] = memory.take(places) ^ values if xor else values
