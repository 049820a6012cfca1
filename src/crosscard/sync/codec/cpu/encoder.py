"""The encoder for the CPU, and the kernels' reference. On a card with no working kernels, it sends dense frames."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch

from crosscard.sync.codec.cpu.finder import ChangeFinder
from crosscard.sync.codec.cpu.summer import Summer
from crosscard.sync.codec.interface import MAX_SHARE, Encoder, Job, Sink, Tally
from crosscard.sync.codec.tensor_bytes import is_plain, stage
from crosscard.sync.device import Device
from crosscard.sync.flat import Flat, bytes_of, copy, flat, pad
from crosscard.sync.format import finite
from crosscard.sync.format.checksum import WORD_KEYS, Totals, block_keys, block_sums, span_totals
from crosscard.sync.format.frames import SLOT_BLOCKS, Changes, write_changes
from crosscard.sync.format.image import BLOCK, WORDS, Image
from crosscard.sync.messages import Frame

STEP = 256
"""Blocks handled at a time, so that each pass after the first finds them in the cache."""
_EDGES = np.arange(STEP + 1) * WORDS
_MANY = MAX_SHARE * STEP * WORDS
"""Changes in one step that make its whole frame dense, since listing them would be slow."""


@dataclass
class _Window:
    """The run of blocks that will be the next frame."""

    slot: int
    buffer: Flat
    first: int
    job: Job
    run_end: int
    """That of the baseline's run, which no frame leaves."""
    blocks: int = 0
    count: int = 0
    changes: list[Changes] | None = field(default_factory=list)
    """None once the frame is sure to be dense."""


class TorchEncoder(Encoder):
    """Encodes a few blocks at a time, with NumPy on the CPU and torch on a card."""

    def __init__(self, image: Image, device: Device) -> None:
        super().__init__(image, device)
        self._sums = np.zeros(image.blocks, np.uint64)
        self._scratch = flat(device.empty(STEP * BLOCK))
        self._keys = block_keys(image.blocks)
        self._summer = Summer(device)
        self._finder = ChangeFinder(STEP * WORDS)
        self._exponents = 0
        """Those of the entry in hand, while it may yet turn out not to be finite."""
        self._sample = np.zeros(image.blocks, np.uint64)
        self._sample_before: Totals | None = None
        self.share: float | None = None
        """The share of words that the last version changed, judged by the first four of each block."""

    def encode(self, entries: Iterable[tuple[int, torch.Tensor]], sink: Sink, job: Job) -> Tally:
        tally, window = Tally(), None
        for index, tensor in entries:
            dtype, first, end = self.image.entries[index].dtype, *self.image.starts[index : index + 2]
            plain = bytes_of(tensor) if first < end and is_plain(tensor, dtype, self.device.where) else None
            block = first
            self._exponents = exponents = finite.exponent_bits(dtype) if job.finite else 0
            run_end, held = job.baseline.run(first) if job.baseline and first < end else (0, True)
            own = job if held else job.without_baseline()
            while block < end:
                follows = window and window.first + window.blocks == block and window.run_end == run_end
                if window and (not follows or window.blocks == SLOT_BLOCKS):
                    self._flush(window, sink, tally)
                    window = None
                if window is None:
                    slot = sink.acquire()
                    window = _Window(slot, flat(sink.buffers[slot]), block, own, run_end)
                blocks = min(end - block, STEP, SLOT_BLOCKS - window.blocks)
                start, size = (block - first) * BLOCK, blocks * BLOCK
                data = (self._scratch if own.compare else window.buffer[window.blocks * BLOCK :])[:size]
                if plain is None:
                    stage(data, tensor, dtype, start)
                elif own.compare and start + BLOCK <= len(plain):  # read in place, all but a last partial block
                    blocks = min(blocks, (len(plain) - start) // BLOCK)
                    data = plain[start : start + blocks * BLOCK]
                else:
                    pad(data, plain[start : start + size])
                self._take(data, slice(block, block + blocks), window, own)
                window.blocks += blocks
                block += blocks
            if self._exponents != exponents:
                tally.not_finite += (self.image.entries[index].name,)
            tensor = plain = data = self._scratch  # the stream may need that memory for its next tensor
        if window:
            self._flush(window, sink, tally)
        if not job.repair:
            self._estimate_share()
        return tally

    def totals(self, sink: Sink) -> Totals:
        sink.wait(self.device.record_event())
        return span_totals(self._sums * self._keys, self.image.starts)

    def _estimate_share(self) -> None:
        if self._sample_before is not None and self.image.blocks:
            self.share = float(np.mean(self._sample.view(np.uint16) != self._sample_before.view(np.uint16)))
        self._sample_before = self._sample.copy()

    def _take(self, data: Flat, blocks: slice, window: _Window, job: Job) -> None:
        kept = None if job.baseline is None else job.baseline.blocks(blocks.start, blocks.stop - blocks.start)
        if not (job.compare and self._compare(data, kept, blocks, window, job)):
            if self._exponents and finite.any_in_blocks(data, self._exponents):
                self._exponents = 0
            if kept is not None:
                copy(kept, data)
            if job.checksum and job.compare:
                self._sums[blocks] = block_sums(data)
            elif job.checksum:  # the data is in the frame's slot, which outlasts this step
                self._summer.start(self._sums[blocks], data)
        if not self.device.is_card:
            self._sample[blocks] = data.view(np.uint64)[:: BLOCK // 8]

    def _compare(self, data: Flat, kept: Flat, blocks: slice, window: _Window, job: Job) -> bool:
        """Count the changes; unless there are too many, also list them and bring the baseline and sums up to date."""
        new, old = data.view(np.uint16), kept.view(np.uint16)
        count = self._finder.compare(new, old)
        window.count += count
        if window.changes is None or count > _MANY or window.count > job.limit * SLOT_BLOCKS * WORDS:
            window.changes = None
            return False
        afresh = job.baseline is not None and not job.baseline.exact
        if job.checksum and afresh:
            self._sums[blocks] = block_sums(data)
        if count:
            places = self._finder.places()
            values, before = new.take(places), old.take(places)
            old[places] = values
            if self._exponents and finite.any_in_words(values, places, self._exponents):
                self._exponents = 0
            if job.checksum and not afresh:
                terms = np.subtract(values, before, dtype=np.int64).view(np.uint64)
                terms *= WORD_KEYS.take(places & (WORDS - 1))
                self._sums[blocks] += span_totals(terms, places.searchsorted(_EDGES[: len(new) // WORDS + 1]))
            places += window.blocks * WORDS
            window.changes.append((places.astype(np.int32), values ^ before if job.xor else values))
        return True

    def _flush(self, window: _Window, sink: Sink, tally: Tally) -> None:
        slot, first, blocks, job = window.slot, window.first, window.blocks, window.job
        frame = Frame(slot, "dense", first, blocks, blocks * BLOCK)
        tally.changes += window.count
        if job.baseline and job.compare and (window.changes is None or window.count > MAX_SHARE * blocks * WORDS):
            copy(window.buffer[: frame.size], job.baseline.blocks(first, blocks))
        elif job.compare:
            size = 0
            if window.changes:
                positions, values = map(np.concatenate, zip(*window.changes, strict=True))
                size = write_changes(window.buffer, blocks, (positions, values))
            frame = Frame(slot, job.kind, first, blocks, size)
            tally.deltas += 1
        self._summer.finish()
        sink.ship(frame, self.device.record_event())
