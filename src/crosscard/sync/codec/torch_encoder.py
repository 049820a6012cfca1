"""The encoder for the CPU, and the kernels' reference. On a card with no working kernels, it sends dense frames."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch

from crosscard.sync.checksum import WORD_KEYS, Totals, block_keys, block_sums, span_totals
from crosscard.sync.codec.base import Encoder, Job, Sink, Tally
from crosscard.sync.codec.staging import bytes_of, copy, is_plain, stage
from crosscard.sync.device import Device
from crosscard.sync.frames import SLOT_BLOCKS, Changes, write_changes
from crosscard.sync.image import BLOCK, WORDS, Image
from crosscard.sync.messages import Frame

STEP = 256
"""Blocks handled at a time, so that each pass after the first finds them in the cache."""
_MANY = 1 << 18


@dataclass
class _Window:
    """The run of blocks that will be the next frame."""

    slot: int
    first: int
    blocks: int = 0
    count: int = 0
    changes: list[Changes] | None = field(default_factory=list)
    """None once the frame is sure to be dense."""


class TorchEncoder(Encoder):
    def __init__(self, image: Image, device: Device) -> None:
        super().__init__(image, device)
        self._sums = np.zeros(image.blocks, np.uint64)
        self._scratch = device.empty(STEP * BLOCK)
        self._differs = np.empty(STEP * WORDS, np.bool_)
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
            while block < end:
                if window and (window.first + window.blocks != block or window.blocks == SLOT_BLOCKS):
                    self._flush(window, sink, job, tally)
                    window = None
                window = window or _Window(sink.acquire(), block)
                blocks = min(end - block, STEP, SLOT_BLOCKS - window.blocks)
                start, size = (block - first) * BLOCK, blocks * BLOCK
                if job.compare and plain is not None and start + size <= len(plain):
                    data = plain[start : start + size]
                else:
                    at = window.blocks * BLOCK
                    data = self._scratch[:size] if job.compare else sink.buffers[window.slot][at : at + size]
                    stage(data, tensor, dtype, start)
                self._take(data, block, window, job)
                window.blocks += blocks
                block += blocks
            tensor = plain = data = self._scratch  # the stream may need that memory for its next tensor
        if window:
            self._flush(window, sink, job, tally)
        return tally

    def totals(self, sink: Sink) -> Totals:
        if self._sample_before is not None and self.image.blocks:
            self.share = float(np.mean(self._sample.view(np.uint16) != self._sample_before.view(np.uint16)))
        self._sample_before = self._sample.copy()
        return span_totals(self._sums, self.image.starts)

    def _take(self, data: torch.Tensor, block: int, window: _Window, job: Job) -> None:
        blocks = slice(block, block + len(data) // BLOCK)
        if data.is_cpu:
            self._sample[blocks] = data.numpy().view(np.uint64)[:: BLOCK // 8]
        kept = None if job.snapshot is None else job.snapshot[blocks.start * BLOCK : blocks.stop * BLOCK]
        if job.compare and kept is not None and self._compare(data, kept, blocks, window, job):
            return
        if kept is not None:
            copy(kept, data)
        if job.checksum:
            self._sums[blocks] = block_sums(data, block)

    def _compare(self, data: torch.Tensor, kept: torch.Tensor, blocks: slice, window: _Window, job: Job) -> bool:
        """Count the changes; unless there are too many, also list them and bring the snapshot and sums up to date."""
        new, old = data.numpy().view(np.uint16), kept.numpy().view(np.uint16)
        differs = np.not_equal(new, old, out=self._differs[: len(new)])
        count = int(np.count_nonzero(differs))
        window.count += count
        if window.changes is None or count > max(_MANY, job.limit * len(new)):
            window.changes = None
            return False
        if count:
            places = np.flatnonzero(differs)
            values, before = new.take(places), old.take(places)
            old[places] = values
            if job.checksum:
                terms = np.subtract(values, before, dtype=np.int64).view(np.uint64)
                terms *= WORD_KEYS.take(places & (WORDS - 1))
                bounds = np.searchsorted(places, np.arange(0, len(new) + 1, WORDS))
                self._sums[blocks] += span_totals(terms, bounds) * block_keys(blocks.start, len(bounds) - 1)
            positions = places.astype(np.int32) + np.int32(window.blocks * WORDS)
            window.changes.append((positions, values ^ before if job.xor else values))
        return True

    def _flush(self, window: _Window, sink: Sink, job: Job, tally: Tally) -> None:
        slot, first, blocks = window.slot, window.first, window.blocks
        frame = Frame(slot, "dense", first, blocks, blocks * BLOCK)
        tally.changes += window.count
        if job.compare and job.snapshot is not None:
            if window.changes is None or window.count > job.limit * blocks * WORDS:
                copy(sink.buffers[slot][: frame.size], job.snapshot[first * BLOCK :][: frame.size])
            else:
                size = 0
                if window.changes:
                    positions, values = map(np.concatenate, zip(*window.changes, strict=True))
                    size = write_changes(sink.buffers[slot].numpy(), blocks, (positions, values))
                frame = Frame(slot, job.kind, first, blocks, size)
                tally.deltas += 1
        sink.ship(frame, self.device.mark())
