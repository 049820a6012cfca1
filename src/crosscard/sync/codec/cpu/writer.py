"""The writer for the CPU, and the kernels' reference. On a card with no working kernels, it takes dense frames."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from crosscard.sync.codec.cpu.encoder import STEP
from crosscard.sync.codec.cpu.summer import Summer
from crosscard.sync.codec.interface import Writer
from crosscard.sync.codec.placed import Placed, holding_of, sum_bounds
from crosscard.sync.codec.tensor_bytes import INTEGERS
from crosscard.sync.device import Device, Event
from crosscard.sync.flat import Flat, as_tensor, copy, flat
from crosscard.sync.format.checksum import Totals, block_keys, block_sums, span_totals
from crosscard.sync.format.frames import Changes, read_changes
from crosscard.sync.format.image import BLOCK, Image
from crosscard.sync.format.region import Region
from crosscard.sync.messages import Frame


class TorchWriter(Writer):
    """Writes a few blocks at a time, with NumPy on the CPU and torch on a card."""

    def __init__(self, image: Image, regions: Sequence[Placed], device: Device, dense_reason: str | None) -> None:
        self._image, self._regions, self._device = image, regions, device
        self.holding = holding_of(regions, dense_reason)
        self._entries = [placed.entry for placed in regions]
        self._memories = [flat(placed.memory) for placed in regions]
        self._blocks = [placed.blocks for placed in regions]
        self._bounds = sum_bounds(regions)
        keys = block_keys(image.blocks)
        self._keys = np.concatenate([keys[:0], *(keys[held.start : held.stop] for held in self._blocks)])
        self._sums = np.zeros_like(self._keys)
        self._summer = Summer(device)
        self._scratch = flat(device.empty(STEP * BLOCK))

    def write(self, frame: Frame, payload: torch.Tensor, measure: bool) -> None:
        data, origin = flat(payload), frame.first * BLOCK
        changes = None if frame.kind == "dense" else read_changes(data, frame.blocks)
        for number, low, high in self._steps(frame.first, frame.blocks):
            region, memory = self._regions[number].region, self._memories[number]
            if changes is None:
                for part in region.within(low, high):
                    source, destination = _views(part, data, origin, memory)
                    copy(destination, source)
            else:
                _apply(region, memory, changes, origin, low, high, xor=frame.kind == "xor")
            if measure:
                self._measure(number, low, high)
        self._summer.finish()

    def measure(self, first: int, blocks: int) -> None:
        for step in self._steps(first, blocks):
            self._measure(*step)
        self._summer.finish()

    def totals(self, wait: Callable[[Event], None]) -> Totals:
        wait(self._device.record_event())
        return span_totals(self._sums * self._keys, self._bounds)

    def _steps(self, first: int, blocks: int) -> Iterator[tuple[int, int, int]]:
        """Each region in these blocks, a step at a time: its number, and a range of whole blocks in bytes."""
        entry = bisect_right(self._image.starts, first) - 1
        after = bisect_left(self._image.starts, first + blocks)
        for number in range(bisect_left(self._entries, entry), bisect_left(self._entries, after)):
            held = self._blocks[number]
            end = min(held.stop, first + blocks)
            for block in range(max(held.start, first), end, STEP):
                yield number, block * BLOCK, min(block + STEP, end) * BLOCK

    def _measure(self, number: int, low: int, high: int) -> None:
        region, memory = self._regions[number].region, self._memories[number]
        at = int(self._bounds[number]) + low // BLOCK - self._blocks[number].start
        start = region.base + low - region.offset
        if not region.dims and low >= region.offset and start % 4 == 0:  # its whole blocks can be read in place
            blocks = (min(high, region.offset + region.run) - low) // BLOCK
            self._summer.start(self._sums[at : at + blocks], memory[start : start + blocks * BLOCK])
            at, low = at + blocks, low + blocks * BLOCK
        if low < high:
            data = self._scratch[: high - low]
            data[:] = 0  # what the region leaves out adds nothing to a sum
            for part in region.within(low, high):
                copy(*_views(part, data, low, memory))
            self._sums[at : at + len(data) // BLOCK] = block_sums(data)


def _views(part: Region, data: Flat, origin: int, memory: Flat) -> Sequence[Flat]:
    """The part in `data`, whose first byte is the image's byte `origin`, and in `memory`."""
    if not part.dims:
        return data[part.offset - origin :][: part.run], memory[part.base :][: part.run]
    unit = part.unit
    data, memory = (as_tensor(whole[: len(whole) // unit * unit]).view(INTEGERS[unit]) for whole in (data, memory))
    return [flat(view) for view in part.views(data, origin, memory, unit)]


def _apply(region: Region, memory: Flat, changes: Changes, origin: int, low: int, high: int, xor: bool) -> None:
    edges = [(max(low, region.offset) - origin) // 2, (min(high, region.end) - origin + 1) // 2]
    part = slice(*changes[0].searchsorted(np.array(edges, dtype=np.int32)))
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
