"""The encoder for cards: one launch covers many tensors, and several launches are in flight at once."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import cycle, repeat
from typing import NamedTuple

import numpy as np
import torch

from crosscard.sync.codec.interface import MAX_SHARE, Encoder, Job, Sink, Tally, ship_unchanged
from crosscard.sync.codec.recomputed import Recomputed
from crosscard.sync.codec.tensor_bytes import is_plain, stage
from crosscard.sync.codec.triton import kernels
from crosscard.sync.codec.triton.launch import settings_for
from crosscard.sync.codec.triton.recomputer import Recomputer
from crosscard.sync.codec.triton.totals import CardTotals
from crosscard.sync.control.messages import Frame
from crosscard.sync.device import Device, Event, reached
from crosscard.sync.flat import as_tensor
from crosscard.sync.format.checksum import Totals
from crosscard.sync.format.finite import exponent_bits
from crosscard.sync.format.frames import MAX_DELTA_BLOCKS, SLOT_BLOCKS, delta_capacity, delta_size
from crosscard.sync.format.image import BLOCK, WORDS, Image, blocks_in

STAGE_BLOCKS = 16384
_FLOAT4 = torch.float4_e2m1fn_x2  # which torch 2.9 cannot copy_
_PARK_BYTES = 16 << 20
_IN_FLIGHT = 3
_FULL_FRAME = 0.48
"""Past this share, the changes of the shortest span would hardly fit one slot."""
_CHANGES_A_FRAME = 2_500_000
_CHANGES_A_PACKED_FRAME = 150_000


class _Span(NamedTuple):
    """A run of blocks, read from their tensors or from the staging buffer that starts at block `stage_first`."""

    first: int
    blocks: int
    stage: torch.Tensor
    stage_first: int = -1
    counted: bool = False
    recomputer: Recomputer | None = None
    """Computes the blocks and their baseline for each launch, in place of a stage."""

    def cut(self, blocks: int) -> Iterator["_Span"]:
        for start in range(0, self.blocks, blocks):
            yield self._replace(first=self.first + start, blocks=min(blocks, self.blocks - start))


class _Launch(NamedTuple):
    span: _Span
    slot: int
    capacity: int
    changes: torch.Tensor
    counted: Event
    compared: int
    """How many of the span's blocks were read."""


def _runs(span: _Span, job: Job) -> Iterator[tuple[_Span, bool]]:
    """The span's part of each of the baseline's runs, and whether that is held."""
    first, end = span.first, span.first + span.blocks
    while first < end:
        stop, held = job.baseline.run(first) if job.baseline else (end, True)
        yield span._replace(first=first, blocks=min(stop, end) - first), held
        first = stop


def cheaper_dense_above(link: float, seconds_a_change: float) -> float:
    """A word costs 2 bytes of the link. A change costs 4, or its time in the kernel, as the two overlap."""
    return min(_FULL_FRAME, (2 / link) / max(4 / link, seconds_a_change))


class FusedEncoder(Encoder):
    """Compares, lists changes and sums in one kernel, which reads the weights once."""

    def __init__(self, image: Image, device: Device) -> None:
        super().__init__(image, device)
        self._warps = settings_for(device.where)
        self._owners = device.table(np.repeat(np.arange(len(image.entries), dtype=np.int32), np.diff(image.starts)))
        self._entries = self._entry_table([0] * len(image.entries))
        self._entries_on_host = device.host_empty(self._entries.numel(), torch.int64).view(self._entries.shape)
        self._unflagged = True
        self._totals = CardTotals(image.starts, device)
        # For each launch in flight, its count of changes on the card and a copy on the host.
        self._counters = cycle(
            [(device.empty(1, torch.int32), device.host_empty(1, torch.int32)) for _ in range(_IN_FLIGHT)]
        )
        self._nothing = device.empty(16)
        self._stages: deque[torch.Tensor] = deque()
        self._stage_views: dict[tuple[int, int, int], torch.Tensor] = {}
        self._places: object = None
        self._parked: list[tuple[int, torch.Tensor]] | None = None
        self._usual_share = self._share = 0.1
        self._todo: deque[_Span] = deque()
        self._launches: deque[_Launch] = deque()

    def encode_resident(self, tensors: Mapping[str, torch.Tensor], places: object, sink: Sink, job: Job) -> Tally:
        if places is not self._places:
            self._places, self._parked = places, self._point_at(tensors)
        if self._parked is None:
            return super().encode_resident(tensors, places, sink, job)
        for index, spot in self._parked:
            entry = self.image.entries[index]
            stage(spot, tensors[entry.name], entry.dtype, 0)
        return self._run([_Span(0, self.image.blocks, self._nothing)], sink, job)

    def encode(self, entries: Iterable[tuple[int, torch.Tensor]], sink: Sink, job: Job) -> Tally:
        # A delta launch may be followed by a dense or a second one, so its stage must last while the next is filled.
        stages = 1 + job.compare
        blocks = min(STAGE_BLOCKS, stages * SLOT_BLOCKS) if job.lean else STAGE_BLOCKS
        if job.lean:
            self._free_stages()
        try:
            while len(self._stages) < stages:
                self._stages.append(self.device.empty(min(blocks, self.image.blocks) * BLOCK))
            return self._run(self._staged(entries, blocks), sink, job)
        finally:
            if job.lean:
                self._free_stages()

    def encode_recomputed(self, baseline: Recomputed, sink: Sink, job: Job) -> Tally:
        recomputer = Recomputer(baseline)
        ranges = baseline.ranges([*baseline.recipes, *baseline.unchanged])
        spans = [_Span(each.start, len(each), self._nothing, recomputer=recomputer) for each in ranges]
        return self._run(spans, sink, job._replace(baseline=None, compare=True))

    def totals(self, sink: Sink) -> Totals:
        return self._totals.read(sink.wait)

    def break_even(self, link: float | None) -> float:
        from crosscard.sync.codec.triton.trial import seconds_a_change  # which uses this class

        return MAX_SHARE if link is None else cheaper_dense_above(link, seconds_a_change(self.device.where))

    def _entry_table(self, addresses: list[int]) -> torch.Tensor:
        exponents = [exponent_bits(entry.dtype) for entry in self.image.entries]
        rows = list(zip(addresses, self.image.starts, self.image.sizes, exponents, repeat(0), strict=False))
        return self.device.table(np.array(rows, dtype=np.uint64))

    def _point_at(self, tensors: Mapping[str, torch.Tensor]) -> list[tuple[int, torch.Tensor]] | None:
        """Aim the kernels at the tensors themselves, but for a few small ones that need a copy. None if too many do."""
        addresses, awkward = [], []
        for index, (entry, size) in enumerate(zip(self.image.entries, self.image.sizes, strict=True)):
            tensor = tensors[entry.name]
            addresses.append(tensor.data_ptr())
            if size and (size % 16 or addresses[-1] % 16 or not is_plain(tensor, entry.dtype, self.device.where)):
                awkward.append(index)
        if sum(self.image.sizes[index] for index in awkward) > _PARK_BYTES:
            return None
        parked = [(index, self.device.empty(-(-self.image.sizes[index] // 16) * 16)) for index in awkward]
        for index, spot in parked:
            addresses[index] = spot.data_ptr()
        self._entries = self._entry_table(addresses)
        return parked

    def _free_stages(self) -> None:
        self._stages.clear()
        self._stage_views.clear()

    def _staged(self, entries: Iterable[tuple[int, torch.Tensor]], room: int) -> Iterator[_Span]:
        """Copy tensors into a stage as they come, and yield it when it is full or the image's order breaks."""
        first = filled = 0
        for index, tensor in entries:
            block, end = self.image.starts[index : index + 2]
            while block < end:
                if filled and (first + filled != block or filled == room):
                    yield _Span(first, filled, self._stages[0], first)
                    self._stages.rotate()
                    filled = 0
                first = first if filled else block
                blocks = min(end - block, room - filled)
                self._stage(index, tensor, filled * BLOCK, (block - self.image.starts[index]) * BLOCK, blocks)
                filled += blocks
                block += blocks
            del tensor  # the stream may need this memory for its next tensor
        if filled:
            yield _Span(first, filled, self._stages[0], first)

    def _stage(self, index: int, tensor: torch.Tensor, at: int, start: int, blocks: int) -> None:
        entry, size, buffer = self.image.entries[index], self.image.sizes[index], self._stages[0]
        if blocks < blocks_in(size) or size % 16 or not tensor.is_contiguous() or entry.dtype == _FLOAT4:
            end = min(blocks * BLOCK, -(-(size - start) // 16) * 16)
            stage(buffer[at : at + end], tensor, entry.dtype, start)
            return
        # Making a view costs as much as launching the copy, and a stream repeats its order.
        key = index, at, id(buffer)
        if key not in self._stage_views:
            if len(self._stage_views) > 4 * len(self.image.entries):
                self._stage_views.clear()
            with torch.inference_mode(False):
                self._stage_views[key] = buffer[at : at + size].view(entry.dtype).view(entry.shape)
        self._stage_views[key].copy_(tensor.detach())

    def _run(self, spans: Iterable[_Span], sink: Sink, job: Job) -> Tally:
        tally = Tally()
        self._todo.clear()
        self._launches.clear()
        self._share = self._usual_share
        if job.finite and not self._unflagged:
            with torch.inference_mode():  # in which the table may have been made
                self._entries[:, -1].zero_()
        self._unflagged = False
        compared = 0
        for span in spans:
            for part, held in _runs(span, job):
                if job.compare and held:
                    compared += part.blocks
                    self._todo.append(part)
                else:
                    self._send_dense(part, sink, job if held else job.without_baseline())
                self._advance(sink, job, tally, busy=span.stage)
        self._totals.start()  # every block has been summed, whatever remains to be sent
        self._advance(sink, job, tally, busy=None)
        if compared * 8 >= self.image.blocks > 0:  # a few small tensors say little of the next version
            self._usual_share = tally.changes / (compared * WORDS)
        if job.finite:
            tally.not_finite = self._flagged(sink)
            self._unflagged = not tally.not_finite
        return tally

    def _flagged(self, sink: Sink) -> tuple[str, ...]:
        self._entries_on_host.copy_(self._entries, non_blocking=True)
        sink.wait(self.device.record_event())
        return tuple(self.image.entries[index].name for index in self._entries_on_host.numpy()[:, -1].nonzero()[0])

    def _advance(self, sink: Sink, job: Job, tally: Tally, busy: torch.Tensor | None) -> None:
        """Launch all that waits, and settle every launch but those that read the stage `busy`."""
        todo, launches = self._todo, self._launches
        while todo or any(launch.span.stage is not busy for launch in launches):
            if todo and len(launches) < _IN_FLIGHT and not (launches and reached(launches[0].counted)):
                self._launch(todo.popleft(), sink, job)
            else:
                self._settle(launches.popleft(), sink, job, tally)

    def _launch(self, span: _Span, sink: Sink, job: Job) -> None:
        # Where dense frames are likely, only count: a long span then costs one launch, and lists nothing in vain.
        only_count = self._share > job.limit and not span.counted
        fitting = int((_CHANGES_A_PACKED_FRAME if job.packed else _CHANGES_A_FRAME) / (self._share * WORDS + 1e-9))
        blocks = 8 * SLOT_BLOCKS if only_count else max(SLOT_BLOCKS, min(fitting, MAX_DELTA_BLOCKS))
        if blocks < span.blocks:
            self._todo.appendleft(span._replace(first=span.first + blocks, blocks=span.blocks - blocks))
            span = span._replace(blocks=blocks)
        slot, capacity = sink.acquire(), 0 if only_count else delta_capacity(span.blocks)
        counter, count = next(self._counters)
        counter.zero_()
        options, compared = (counter, capacity, int(job.xor)), span.blocks
        if span.recomputer:
            compared = self._launch_pieces(span, span.recomputer, sink.buffers[slot], options)
        else:
            arguments = self._arguments(span, sink, job, slot)
            kernels.encode[(span.blocks,)](*arguments, *options, 0, 0, num_warps=self._warps.encode)
        with self.device.side_stream(self.device.record_event(), "counts"):
            count.copy_(counter, non_blocking=True)
            self._launches.append(_Launch(span, slot, capacity, count, self.device.record_event(), compared))

    def _launch_pieces(self, span: _Span, source: Recomputer, out: torch.Tensor, options: tuple[object, ...]) -> int:
        """Fill one frame an entry at a time, with no wait between them. Returns how many blocks that reads."""
        out[: 8 * span.blocks].zero_()  # the header, for the blocks that no launch covers
        compared = 0
        for index, first, blocks in source.pieces(span.first, span.blocks):
            source.load(index, old_too=True)
            start, earlier = self.image.starts[index], first - span.first
            old = source.old[(first - start) * BLOCK :] if first > start else source.old
            arguments = self._entries, self._owners, source.new, start, old, self._totals.sums, out, first, *options
            kernels.encode[(blocks,)](*arguments, earlier, span.blocks - earlier - blocks, num_warps=self._warps.encode)
            compared += blocks
        return compared

    def _settle(self, launch: _Launch, sink: Sink, job: Job, tally: Tally) -> None:
        sink.wait(launch.counted)
        span, slot, capacity, count = launch.span, launch.slot, launch.capacity, int(launch.changes)
        share = count / (max(launch.compared, 1) * WORDS)
        self._share = max(share, min(self._usual_share, job.limit))
        tally.changes += 0 if span.counted else count
        if span.recomputer and (share > job.limit or count > capacity):
            sink.give_back(slot)
            span.recomputer.forget_old()
            if share > job.limit or span.blocks == 1:
                tally.deltas += self._send_pieces(span, span.recomputer, sink)
            else:  # no baseline remembers which blocks found room, so all are computed again
                halves = span._replace(counted=True).cut(-(-span.blocks // 2) if capacity else span.blocks)
                self._todo.extendleft(reversed(list(halves)))
            return
        if share > job.limit:
            sink.give_back(slot)
            self._send_dense(span, sink, job)
            return
        if count and not capacity:
            sink.give_back(slot)
        else:
            sink.ship(
                Frame(slot, job.kind, span.first, span.blocks, delta_size(span.blocks, min(count, capacity))), None
            )
            tally.deltas += 1
        if count > capacity:  # the blocks that found no room still differ from the baseline
            self._todo.appendleft(span._replace(counted=True))

    def _send_pieces(self, span: _Span, source: Recomputer, sink: Sink) -> int:
        """Send whole the blocks that may have changed. Returns the number of empty deltas between them."""
        block, deltas = span.first, 0
        for index, first, blocks in source.pieces(span.first, span.blocks):
            deltas += ship_unchanged(range(block, first), sink)
            source.load(index, old_too=False)
            self._send_dense(_Span(first, blocks, source.new, self.image.starts[index]), sink, Job())
            block = first + blocks
        return deltas + ship_unchanged(range(block, span.first + span.blocks), sink)

    def _send_dense(self, span: _Span, sink: Sink, job: Job) -> None:
        for part in span.cut(SLOT_BLOCKS):
            slot = sink.acquire()
            arguments = *self._arguments(part, sink, job, slot), int(job.baseline is not None)
            kernels.gather[(part.blocks,)](*arguments, num_warps=self._warps.gather)
            sink.ship(Frame(slot, "dense", part.first, part.blocks, part.blocks * BLOCK), self.device.record_event())

    def _arguments(self, span: _Span, sink: Sink, job: Job, slot: int) -> tuple[torch.Tensor | int, ...]:
        baseline = self._nothing if job.baseline is None else as_tensor(job.baseline.blocks(span.first, span.blocks))
        source = self._entries, self._owners, span.stage, span.stage_first
        return *source, baseline, self._totals.sums, sink.buffers[slot], span.first
