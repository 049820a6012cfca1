"""The encoder for cards: one launch covers many tensors, and several launches are in flight at once."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import NamedTuple

import torch

from crosscard.sync.codec.baseline import Snapshot
from crosscard.sync.codec.interface import MAX_SHARE, Encoder, Job, Sink, Tally, ship_unchanged
from crosscard.sync.codec.recomputed import Recomputed
from crosscard.sync.codec.recorder import Recorder
from crosscard.sync.codec.tensor_bytes import stage
from crosscard.sync.codec.triton.counters import Counter, Counters
from crosscard.sync.codec.triton.pace import Pace
from crosscard.sync.codec.triton.recomputer import Recomputer
from crosscard.sync.codec.triton.stages import Stages
from crosscard.sync.codec.triton.streamer import Streamer
from crosscard.sync.codec.triton.tables import AS_IS, CanCast, Place, Tables
from crosscard.sync.device import Device, reached
from crosscard.sync.flat import as_tensor
from crosscard.sync.format.checksum import Totals
from crosscard.sync.format.frames import SLOT_BLOCKS, delta_capacity, delta_size
from crosscard.sync.format.image import WORDS, Image
from crosscard.sync.format.manifest import TensorSpec
from crosscard.sync.messages import Frame

STAGE_BLOCKS = 16384
_PARK_BYTES = 16 << 20
_IN_FLIGHT = 3
_FULL_FRAME = 0.48
"""Past this share, the changes of the shortest span would hardly fit one slot."""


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
    counter: Counter
    compared: int
    """How many of the span's blocks were read."""


def _runs(span: _Span, job: Job) -> Iterator[tuple[_Span, bool]]:
    """The span's part of each of the baseline's runs, and whether that is held."""
    first, end = span.first, span.first + span.blocks
    while first < end:
        stop, held = job.baseline.run(first) if job.baseline else (end, True)
        yield span._replace(first=first, blocks=min(stop, end) - first), held
        first = stop


def _kept(span: _Span, job: Job) -> torch.Tensor | None:
    return None if job.baseline is None else as_tensor(job.baseline.blocks(span.first, span.blocks))


def cheaper_dense_above(link: float, seconds_a_change: float) -> float:
    """A word costs 2 bytes of the link. A change costs 4, or its time in the kernel, as the two overlap."""
    return min(_FULL_FRAME, (2 / link) / max(4 / link, seconds_a_change))


class FusedEncoder(Encoder):
    """Compares, lists changes and sums in one kernel, which reads the weights once."""

    def __init__(self, image: Image, device: Device, can_cast: CanCast = lambda dtype, coded: False) -> None:
        super().__init__(image, device)
        self._tables = Tables(image, device, can_cast)
        self._unflagged = True
        self._counters = Counters(device)
        self._stages = Stages(image, device)
        self._places: object = None
        self._parked: list[tuple[int, torch.Tensor]] | None = None
        self._pace = Pace()
        self._fetched = False
        """The totals and flags are on their way, and nothing has been launched since."""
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
        self._begin(job)
        return self._run([_Span(0, self.image.blocks, self._tables.nothing)], sink, job)

    def encode(self, entries: Iterable[tuple[int, torch.Tensor]], sink: Sink, job: Job) -> Tally:
        # A delta launch may be followed by a dense or a second one, so its stage must last while the next is filled.
        stages = 1 + job.compare
        self._begin(job)
        if job.lean:
            self._stages.free()
        try:
            self._stages.take(stages, min(STAGE_BLOCKS, stages * SLOT_BLOCKS) if job.lean else STAGE_BLOCKS)
            if job.baseline and self._streams(job):
                streamer = Streamer(self._tables, self._stages, self._counters, self._pace, sink, job)
                streamer.compare(entries, job.baseline)
                self._fetch(job)
                return self._end(streamer.finish(), streamer.compared, sink, job)
            filled = self._stages.fill(entries)
            return self._run((_Span(first, blocks, buffer, first) for first, blocks, buffer in filled), sink, job)
        finally:
            if job.lean:
                self._stages.free()

    def encode_recomputed(self, baseline: Recomputed, sink: Sink, job: Job) -> Tally:
        recomputer = Recomputer(baseline)
        ranges = baseline.ranges([*baseline.recipes, *baseline.unchanged])
        spans = [_Span(each.start, len(each), self._tables.nothing, recomputer=recomputer) for each in ranges]
        self._begin(job)
        return self._run(spans, sink, job._replace(baseline=None, compare=True))

    def totals(self, sink: Sink) -> Totals:
        return self._tables.totals.read(sink.wait)

    def break_even(self, link: float | None) -> float:
        return MAX_SHARE if link is None else cheaper_dense_above(link, _seconds_a_change(self.device.where))

    def _point_at(self, tensors: Mapping[str, torch.Tensor]) -> list[tuple[int, torch.Tensor]] | None:
        """Aim the kernels at the tensors themselves, but for a few small ones that need a copy. None if too many do."""
        places = [self._tables.place_of(index, tensors) for index in range(len(self.image.entries))]
        awkward = [index for index, place in enumerate(places) if place is None and self.image.sizes[index]]
        if sum(self.image.sizes[index] for index in awkward) > _PARK_BYTES:
            return None
        parked = [(index, self.device.empty(-(-self.image.sizes[index] // 16) * 16)) for index in awkward]
        for index, spot in parked:
            places[index] = Place(spot.data_ptr())
        self._tables.point_at([place or Place() for place in places])
        return parked

    def _streams(self, job: Job) -> bool:
        """Whether a `Streamer` can take this job, and is likely to be quicker than filling stages."""
        usual = job.compare and self.image.blocks > 0 and not (job.lean or self._pace.dense)
        return usual and all(held for _, held in _runs(_Span(0, self.image.blocks, self._tables.nothing), job))

    def _begin(self, job: Job) -> None:
        self._todo.clear()
        self._launches.clear()
        self._pace.begin(job)
        if job.finite and not self._unflagged:
            self._tables.clear_flags()
        self._unflagged = self._fetched = False

    def _run(self, spans: Iterable[_Span], sink: Sink, job: Job) -> Tally:
        tally, compared = Tally(), 0
        for span in spans:
            for part, held in _runs(span, job):
                if job.compare and held:
                    compared += part.blocks
                    self._todo.append(part)
                else:
                    self._send_dense(part, sink, job if held else job.without_baseline())
                self._advance(sink, job, tally, busy=span.stage)
        self._advance(sink, job, tally, busy=None)
        return self._end(tally, compared, sink, job)

    def _fetch(self, job: Job) -> None:
        self._tables.fetch(job.finite)
        self._fetched = True

    def _end(self, tally: Tally, compared: int, sink: Sink, job: Job) -> Tally:
        if compared * 8 >= self.image.blocks > 0:  # a few small tensors say little of the next version
            self._pace.end(tally.changes, compared)
        if not self._fetched:
            self._fetch(job)
        if job.finite:
            tally.not_finite = self._tables.flagged(sink.wait)
            self._unflagged = not tally.not_finite
        return tally

    def _advance(self, sink: Sink, job: Job, tally: Tally, busy: torch.Tensor | None) -> None:
        """Launch all that waits, and settle every launch but those that read the stage `busy`."""
        todo, launches = self._todo, self._launches
        while todo or any(launch.span.stage is not busy for launch in launches):
            if todo and len(launches) < _IN_FLIGHT and not (launches and reached(launches[0].counter.fetched)):
                self._launch(todo.popleft(), sink, job)
                continue
            if busy is None and len(launches) == 1 and not todo:  # the host has time while the last kernel runs
                self._fetch(job)
            self._settle(launches.popleft(), sink, job, tally)

    def _launch(self, span: _Span, sink: Sink, job: Job) -> None:
        # Where dense frames are likely, only count: a long span then costs one launch, and lists nothing in vain.
        only_count = self._pace.dense and not span.counted
        blocks = 8 * SLOT_BLOCKS if only_count else self._pace.blocks
        if blocks // 2 < self.image.blocks - span.first <= blocks and not (only_count or span.counted):
            blocks = max(SLOT_BLOCKS, -(-span.blocks // 2))  # nothing hides the trip of the last frame, so halve it
        if blocks < span.blocks:
            self._todo.appendleft(span._replace(first=span.first + blocks, blocks=span.blocks - blocks))
            span = span._replace(blocks=blocks)
        slot, capacity = sink.acquire(), 0 if only_count else delta_capacity(span.blocks)
        tables, counter, out = self._tables, self._counters.take(), sink.buffers[slot]
        options, compared, self._fetched = (counter.on_card, capacity, int(job.xor)), span.blocks, False
        if span.recomputer:
            compared = self._launch_pieces(span, span.recomputer, out, options)
        else:
            source = tables.entries, tables.owners, span.stage, span.stage_first, _kept(span, job), tables.totals.sums
            encode, _, constants = tables.kernels_for(span.stage_first)
            encode(span.blocks, *source, out, span.first, *options, 0, 0, 0, tables.nothing, 0, AS_IS, *constants)
        counter.fetch()
        self._launches.append(_Launch(span, slot, capacity, counter, compared))

    def _launch_pieces(self, span: _Span, source: Recomputer, out: torch.Tensor, options: tuple[object, ...]) -> int:
        """Fill one frame an entry at a time, with no wait between them. Returns how many blocks that reads."""
        out[: 8 * span.blocks].zero_()  # the header, for the blocks that no launch covers
        tables, compared = self._tables, 0
        encode, _, constants = tables.plain
        for index, first, blocks in source.pieces(span.first, span.blocks):
            source.load(index, old_too=True)
            start, earlier = self.image.starts[index], first - span.first
            arguments = tables.entries, tables.owners, source.new, start, source.old, tables.totals.sums, out, first
            within = earlier, span.blocks - earlier - blocks, first - start
            encode(blocks, *arguments, *options, *within, tables.nothing, 0, AS_IS, *constants)
            compared += blocks
        return compared

    def _settle(self, launch: _Launch, sink: Sink, job: Job, tally: Tally) -> None:
        span, slot, capacity, count = launch.span, launch.slot, launch.capacity, launch.counter.read(sink.wait)
        dense = self._pace.note(count, launch.compared)
        tally.changes += 0 if span.counted else count
        if span.recomputer and (dense or count > capacity):
            sink.give_back(slot)
            span.recomputer.forget_old()
            if dense or span.blocks == 1:
                tally.deltas += self._send_pieces(span, span.recomputer, sink)
            else:  # no baseline remembers which blocks found room, so all are computed again
                halves = span._replace(counted=True).cut(-(-span.blocks // 2) if capacity else span.blocks)
                self._todo.extendleft(reversed(list(halves)))
            return
        if dense:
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
        self._fetched = False
        blocks = range(span.first, span.first + span.blocks)
        self._tables.send_dense(blocks, span.stage, span.stage_first, _kept(span, job), sink)


@cache
def _seconds_a_change(where: torch.device) -> float:
    """What each changed word adds to the time of encoding on this card."""
    device, words = Device(where), SLOT_BLOCKS * WORDS
    image = Image([TensorSpec("timed", torch.int16, (words,))])
    weights = {"timed": device.empty(words, torch.int16).zero_()}
    encoder, sink = FusedEncoder(image, device), Recorder(device)
    job = Job(Snapshot(device.empty(image.padded).zero_()), compare=True, limit=1.0)

    def seconds(step: int) -> float:
        weights["timed"][::4] += step
        sink.clear()
        sink.wait(device.record_event())
        started = time.perf_counter()
        encoder.encode_resident(weights, weights, sink, job)
        return time.perf_counter() - started

    quiet, busy = (min(seconds(step) for _ in range(4)) for step in (0, 1))
    return max(0.0, busy - quiet) / (words // 4)
