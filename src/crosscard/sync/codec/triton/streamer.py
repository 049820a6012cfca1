"""Deltas of a stream in which little changes, with each tensor compared where it lies.

A tensor may be gone before its changes have been counted, so nothing may need a second look at it. The baseline takes
every change at once. Those that overflow a frame are marked, a bit for each word, and sent from the baseline.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import cycle

import torch

from crosscard.sync.codec.baseline import Baseline
from crosscard.sync.codec.interface import Job, Sink, Tally
from crosscard.sync.codec.tensor_bytes import FLOATS
from crosscard.sync.codec.triton import kernels
from crosscard.sync.codec.triton.counters import Counter, Counters
from crosscard.sync.codec.triton.pace import Pace
from crosscard.sync.codec.triton.stages import Stages
from crosscard.sync.codec.triton.tables import AS_IS, Tables
from crosscard.sync.device import Event, reached
from crosscard.sync.flat import UNWRAPPED, as_tensor
from crosscard.sync.format.frames import delta_capacity, delta_size
from crosscard.sync.format.image import BLOCK, WORDS
from crosscard.sync.messages import Frame

_LOOKS_A_BATCH = 2
_MARK_BYTES = WORDS // 8
_POINTERS = (*FLOATS, torch.uint8)
"""The dtypes of which any Triton takes a tensor as an argument."""


@dataclass(slots=True)
class _Batch:
    """Neighbouring blocks, from one tensor or many, whose changes go in one list."""

    first: int
    end: int
    """Where it stands. It grows up to `limit`."""
    limit: int
    snapshot: torch.Tensor
    slot: int
    """Its frame has the header of a batch that reaches `limit`."""
    capacity: int
    marks: torch.Tensor
    counter: Counter


class Streamer:
    """Encodes one version against a baseline that holds all of it. The second stage has the marks of two batches."""

    def __init__(self, tables: Tables, stages: Stages, counters: Counters, pace: Pace, sink: Sink, job: Job) -> None:
        self._tables, self._stages, self._pace, self._sink, self._job = tables, stages, pace, sink, job
        halves = stages.buffers[1].chunk(2)
        self._counters, self._marks = counters, cycle(halves)
        self._room = len(halves[0]) // _MARK_BYTES
        """The most blocks in a batch."""
        self._counting: deque[_Batch] = deque()
        self.tally = Tally()
        self.compared = 0

    def compare(self, entries: Iterable[tuple[int, torch.Tensor]], baseline: Baseline) -> None:
        """Launch for each tensor. This loop sets the pace of a stream, so it looks up and builds little."""
        tables, stages = self._tables, self._stages
        starts, pointer = tables.image.starts, tables.plain.encode.pointer
        rows, owners, sums = map(pointer, (tables.entries, tables.owners, tables.totals.sums))
        xor, mark, stage = int(self._job.xor), kernels.MARK.value, stages.buffers[0]
        batch, until_look = None, 0
        for index, tensor in entries:
            block = start = starts[index]
            usual = type(tensor) in UNWRAPPED and tensor.dtype in _POINTERS
            end, source = starts[index + 1], tables.source_of(index, tensor) if usual else None
            in_place = source is not None
            launch, _, constants = tables.casting if source else tables.plain
            while block < end:
                if batch is None or not block == batch.end < batch.limit:
                    batch = self._begin(batch, block, baseline)
                    memory = batch.snapshot, self._sink.buffers[batch.slot], batch.counter.on_card, batch.marks
                    snapshot, listed, counter, marks = map(pointer, memory)
                blocks, earlier = (end if end < batch.limit else batch.limit) - block, block - batch.first
                if not in_place:
                    blocks = min(blocks, len(stage) // BLOCK)
                    stages.copy(index, tensor, 0, (block - start) * BLOCK, blocks)
                launch(
                    blocks, rows, owners, pointer(tensor if in_place else stage), start if in_place else block,
                    snapshot, sums, listed, block, counter, batch.capacity, xor,
                    earlier, batch.limit - block - blocks, earlier, marks, mark, source or AS_IS, *constants,
                )  # fmt: skip
                batch.end = block = block + blocks
                until_look -= blocks
                if until_look < 0:
                    until_look = (batch.limit - batch.first) // _LOOKS_A_BATCH
                    self._look()
            del tensor  # the stream may need this memory for its next tensor
        self._end(batch)

    def finish(self) -> Tally:
        while self._counting:
            self._settle(self._counting.popleft())
        return self.tally

    def _begin(self, last: _Batch | None, first: int, baseline: Baseline) -> _Batch:
        self._end(last)
        if len(self._counting) == 2:  # its memory is next
            self._settle(self._counting.popleft())
        limit = min(first + min(self._room, self._pace.blocks), baseline.run(first)[0], self._tables.image.blocks)
        snapshot, capacity = as_tensor(baseline.blocks(first, limit - first)), delta_capacity(limit - first)
        slot, counter = self._sink.acquire(), self._counters.take()
        return _Batch(first, first, limit, snapshot, slot, capacity, next(self._marks), counter)

    def _end(self, batch: _Batch | None) -> None:
        if batch:
            batch.counter.fetch()
            self._counting.append(batch)
            self.compared += batch.end - batch.first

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
        if self._pace.note(count, blocks):
            sink.give_back(batch.slot)
            self._tables.send_dense(range(batch.first, batch.end), batch.snapshot, batch.first, None, sink)
            return
        size, written = delta_size(blocks, min(count, batch.capacity)), None
        if size and (gap := 8 * (batch.limit - batch.end)):  # the stream went elsewhere, so the header is shorter
            frame = sink.buffers[batch.slot]
            frame[8 * blocks : size] = frame[8 * blocks + gap : size + gap].clone()
            written = self._tables.device.record_event()
        self._ship(Frame(batch.slot, self._job.kind, batch.first, blocks, size), written)
        if count > batch.capacity:
            for first in range(batch.first, batch.end, step := self._pace.blocks):
                self._resend(batch, first, min(step, batch.end - first))

    def _resend(self, batch: _Batch, first: int, blocks: int) -> None:
        """Send what is marked in these blocks. The old values are gone, so it goes as new ones, never as XORs."""
        tables, sink, counter, capacity = self._tables, self._sink, batch.counter, delta_capacity(blocks)
        source = tables.entries, tables.owners, batch.snapshot, batch.first, batch.snapshot, tables.totals.sums
        options = counter.on_card, capacity, 0, 0, 0, first - batch.first, batch.marks, kernels.RESEND.value
        count = capacity + 1
        while count > capacity:
            slot = sink.acquire()
            counter.on_card.zero_()
            tables.plain.encode(blocks, *source, sink.buffers[slot], first, *options, AS_IS, *tables.plain.constants)
            counter.fetch()
            if count := counter.read(sink.wait):
                self._ship(Frame(slot, "delta", first, blocks, delta_size(blocks, min(count, capacity))))
            else:
                sink.give_back(slot)

    def _ship(self, frame: Frame, written: Event = None) -> None:
        self._sink.ship(frame, written)
        self.tally.deltas += 1
