"""Deltas of a stream in which little changes, with each tensor compared where it lies.

A tensor may be gone before its changes have been counted, so nothing may need a second look at it. Its changes are
listed in a buffer several frames long, and the baseline takes them all, so that it can be sent if even that overflows.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import cycle

import torch

from crosscard.sync.codec.baseline import Baseline
from crosscard.sync.codec.interface import Job, Sink, Tally
from crosscard.sync.codec.tensor_bytes import is_plain
from crosscard.sync.codec.triton.pace import Pace
from crosscard.sync.codec.triton.stages import Stages
from crosscard.sync.codec.triton.tables import Counter, Tables
from crosscard.sync.control.messages import Frame
from crosscard.sync.device import reached
from crosscard.sync.flat import as_tensor
from crosscard.sync.format.frames import MAX_DELTA_BLOCKS, delta_capacity, delta_size
from crosscard.sync.format.image import BLOCK

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_UNWRAPPED = (torch.Tensor, torch.nn.Parameter)  # a subclass may keep its data elsewhere
_LOOKS_A_BATCH = 4


@dataclass(slots=True)
class _Batch:
    """Neighbouring blocks, from one tensor or many, whose changes go in one list."""

    first: int
    end: int
    """Where it stands. It grows up to `limit`."""
    limit: int
    snapshot: torch.Tensor
    listed: torch.Tensor
    counter: Counter


class Streamer:
    """Encodes one version against a baseline that holds all of it. It needs both stages: the second has its lists."""

    def __init__(
        self, tables: Tables, stages: Stages, counters: list[Counter], pace: Pace, sink: Sink, job: Job
    ) -> None:
        self._tables, self._stages, self._pace, self._sink, self._job = tables, stages, pace, sink, job
        lists = stages.buffers[1].chunk(2)
        self._lists = cycle(zip(lists, counters, strict=False))
        self._room = min(MAX_DELTA_BLOCKS, len(lists[0]) // 64)
        """The blocks that a list has a header for."""
        self._capacity = len(lists[0]) // 4 - 2 * self._room
        self._counting: deque[_Batch] = deque()
        self.tally = Tally()
        self.compared = 0

    def compare(self, entries: Iterable[tuple[int, torch.Tensor]], baseline: Baseline) -> None:
        """Launch for each tensor. This loop sets the pace of a stream, so it looks up little."""
        tables, stages, room = self._tables, self._stages, self._room
        image, where, launch = tables.image, tables.device.where, tables.encode
        rows, owners, sums = tables.entries, tables.owners, tables.totals.sums
        capacity, xor = self._capacity, int(self._job.xor)
        stage_blocks = len(stages.buffers[0]) // BLOCK
        batch, next_look = None, 0
        for index, tensor in entries:
            block = start = image.starts[index]
            end, dtype = image.starts[index + 1], image.entries[index].dtype
            in_place = type(tensor) in _UNWRAPPED and dtype in _FLOATS and is_plain(tensor, dtype, where)
            in_place = in_place and not (image.sizes[index] | tensor.data_ptr()) % 16
            while block < end:
                if batch is None or not block == batch.end < batch.limit:
                    batch = self._begin(batch, block, baseline)
                blocks, earlier = min(end, batch.limit) - block, block - batch.first
                if not in_place:
                    blocks = min(blocks, stage_blocks)
                    stages.copy(index, tensor, 0, (block - start) * BLOCK, blocks)
                source = (tensor, start) if in_place else (stages.buffers[0], block)
                output = batch.snapshot, sums, batch.listed, block, batch.counter.on_card, capacity, xor
                launch(blocks, rows, owners, *source, *output, earlier, room - earlier - blocks, earlier, 1)
                del source
                batch.end = block = block + blocks
                self.compared += blocks
                if self.compared >= next_look:
                    next_look = self.compared + (batch.limit - batch.first) // _LOOKS_A_BATCH
                    self._look()
            del tensor  # the stream may need this memory for its next tensor
        self._end(batch)

    def finish(self) -> Tally:
        while self._counting:
            self._settle(self._counting.popleft())
        return self.tally

    def _begin(self, last: _Batch | None, first: int, baseline: Baseline) -> _Batch:
        self._end(last)
        if len(self._counting) == 2:  # its list is next
            self._settle(self._counting.popleft())
        limit = min(first + min(self._room, self._pace.blocks), baseline.run(first)[0], self._tables.image.blocks)
        listed, counter = next(self._lists)
        counter.on_card.zero_()
        return _Batch(first, first, limit, as_tensor(baseline.blocks(first, limit - first)), listed, counter)

    def _end(self, batch: _Batch | None) -> None:
        if batch:
            batch.counter.fetch()
            self._counting.append(batch)

    def _look(self) -> None:
        """Keep earlier batches moving, with no wait."""
        if self._counting and reached(self._counting[0].counter.fetched):
            self._settle(self._counting.popleft())
        else:
            self._sink.wait(None)

    def _settle(self, batch: _Batch) -> None:
        sink, blocks = self._sink, batch.end - batch.first
        count = batch.counter.read(sink.wait)
        self.tally.changes += count
        if self._pace.note(count, blocks) or count > self._capacity:
            self._tables.send_dense(range(batch.first, batch.end), batch.snapshot, batch.first, None, sink)
            return
        listed, capacity = batch.listed.view(torch.int32), delta_capacity(blocks)
        header, changes = listed[: 2 * blocks], listed[2 * self._room :]
        for low in range(0, max(count, 1), capacity):
            slot, high = sink.acquire(), min(count, low + capacity)
            size = delta_size(blocks, high - low)
            if size:
                parts = header if count <= capacity else _clipped(header, low, high), changes[low:high]
                torch.cat(parts, out=sink.buffers[slot][:size].view(torch.int32))
            sink.ship(Frame(slot, self._job.kind, batch.first, blocks, size), self._tables.device.record_event())
            self.tally.deltas += 1


def _clipped(header: torch.Tensor, low: int, high: int) -> torch.Tensor:
    """The header for the changes from `low` to `high` alone. A block's own may be cut in two."""
    starts, counts = header[0::2], header[1::2]
    first, end = starts.clamp(low, high), (starts + counts).clamp(low, high)
    return torch.stack([first - low, end - first], dim=1).flatten()
