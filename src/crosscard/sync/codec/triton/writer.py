"""The writer for cards: one launch writes a frame through every route of the same kind."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl

from crosscard.sync.codec.interface import Writer
from crosscard.sync.codec.placed import Placed, holding_of, sum_bounds
from crosscard.sync.codec.triton import kernels
from crosscard.sync.codec.triton.launch import Launcher, settings_for
from crosscard.sync.codec.triton.totals import CardTotals
from crosscard.sync.device import Device, Event
from crosscard.sync.format.checksum import Totals
from crosscard.sync.format.image import BLOCK
from crosscard.sync.messages import Frame

_NARROW = 2**31 - 2 * BLOCK
_BATCH = 128


class _Kind(NamedTuple):
    """What a kernel is compiled for."""

    dims: int
    unit: int
    """Bytes moved at a time: 4 for one aligned run, else 2 or 1."""
    wide: bool
    """Offsets within the region need 64 bits, which divide slowly."""

    @classmethod
    def of(cls, placed: Placed) -> "_Kind":
        region = placed.region
        if not region.dims and not (placed.address % 16 or region.offset % 16 or region.run % 16):
            return cls(0, 4, wide=True)
        unit = 1 if placed.address % 2 else min(region.unit, 2)
        reach = max(region.end - region.offset, region.memory_end - region.base)
        return cls(len(region.dims), unit, wide=reach > _NARROW)


class _Table:
    """Regions of one kind, and their blocks in the image's order."""

    def __init__(self, kind: _Kind, regions: Sequence[tuple[Placed, int]], device: Device) -> None:
        settings, index = settings_for(device.where), tl.int64 if kind.wide else tl.int32
        whole = settings.for_blocks(kind.unit == 4, kind.wide)
        self.write_dense, self.measure = Launcher(kernels.write_dense, whole), Launcher(kernels.measure, whole)
        self.write_delta = Launcher(kernels.write_delta, settings.for_changes(kind.wide and kind.dims > 0))
        warps = settings.write_and_measure if kind.unit == 4 else None
        self.write_and_measure = Launcher(kernels.write_and_measure, {"num_warps": warps}) if warps else None
        # The constants of the kernels that cover whole blocks, and of the one that writes changes.
        self.whole_blocks = kind.dims, kind.unit, index
        self.changes = kind.dims, min(kind.unit, 2), index, _BATCH
        rows = []
        for placed, first_sum in regions:
            region = placed.region
            dims = [n for size, *strides in region.dims for n in (size, *(stride // kind.unit for stride in strides))]
            rows.append([placed.address, region.offset, region.run, (first_sum - placed.blocks.start) % 2**64, *dims])
        self.regions = device.table(np.array(rows, dtype=np.uint64))
        spans = [placed.blocks for placed, _ in regions]
        blocks = np.concatenate([np.arange(span.start, span.stop, dtype=np.int32) for span in spans])
        numbers = np.repeat(np.arange(len(spans), dtype=np.int32), [len(span) for span in spans])
        order = np.argsort(blocks, kind="stable")
        self.blocks = blocks[order]
        self.items = device.table(np.stack([numbers[order], self.blocks], axis=1))


class FusedWriter(Writer):
    """Writes and sums with kernels that find each address from a table of regions."""

    def __init__(self, regions: Sequence[Placed], device: Device) -> None:
        self._regions = regions  # keeps their memory alive
        self.holding = holding_of(regions, None)
        bounds = sum_bounds(regions)
        self._totals = CardTotals(bounds, device)
        kinds = defaultdict(list)
        for placed, first_sum in zip(regions, bounds.tolist(), strict=False):
            kinds[_Kind.of(placed)].append((placed, first_sum))
        self._tables = [_Table(kind, members, device) for kind, members in kinds.items()]

    def write(self, frame: Frame, payload: torch.Tensor, measure: bool) -> None:
        delta = payload, frame.first, frame.blocks, frame.size // 4 - 2 * frame.blocks, int(frame.kind == "xor")
        for table, items in self._launches(frame.first, frame.blocks):
            if frame.kind == "dense":
                table.write_dense(*items, payload, frame.first, *table.whole_blocks)
            elif frame.size and measure and table.write_and_measure:
                table.write_and_measure(*items, *delta, self._totals.sums, _BATCH)
                continue
            elif frame.size:
                table.write_delta(*items, *delta, *table.changes)
            if measure:
                table.measure(*items, self._totals.sums, *table.whole_blocks)

    def measure(self, first: int, blocks: int) -> None:
        for table, items in self._launches(first, blocks):
            table.measure(*items, self._totals.sums, *table.whole_blocks)

    def totals(self, wait: Callable[[Event], None]) -> Totals:
        self._totals.start()
        return self._totals.read(wait)

    def _launches(
        self, first: int, blocks: int
    ) -> Iterator[tuple[_Table, tuple[int, torch.Tensor, torch.Tensor, int]]]:
        """Each table that has some of these blocks, with how many items those are and where they are listed."""
        edges = np.array([first, first + blocks], dtype=np.int32)
        for table in self._tables:
            start, stop = table.blocks.searchsorted(edges).tolist()
            if start < stop:
                yield table, (stop - start, table.regions, table.items, start)
